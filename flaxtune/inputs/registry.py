"""The built-in input types, keyed by the name that a run directory stores."""

from flaxtune.inputs.base import Inputs
from flaxtune.inputs.image import Images
from flaxtune.inputs.text import Texts

INPUTS: dict[str, type[Inputs]] = {input_type.name: input_type for input_type in (Inputs, Images, Texts)}
