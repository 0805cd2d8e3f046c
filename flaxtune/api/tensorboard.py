"""Logging each epoch's record as TensorBoard scalars."""

from collections.abc import Callable, Sequence
from pathlib import Path

from flaxtune.storage.progress import EpochRecord
from flaxtune.system.extras import require_extra


def create_tensorboard_logger(directory: Path, groups: Sequence[str]) -> Callable[[EpochRecord], None]:
    """Return a function that logs the metrics in a record, and the learning rate of each of `groups`."""
    tensorboardx = require_extra("tensorboardX", "tensorboard", "tensorboard=true")

    def log_record(record: EpochRecord) -> None:
        with tensorboardx.SummaryWriter(str(directory), filename_suffix=f".{record['step']}") as writer:
            for key, value in record.items():
                if key.startswith(("train_", "val_")) and value is not None:
                    writer.add_scalar(key.replace("_", "/", 1), value, record["step"])
            for group in groups:
                writer.add_scalar(f"rate/{group}", record["applied_rates"].get(group, 0.0), record["step"])

    return log_record
