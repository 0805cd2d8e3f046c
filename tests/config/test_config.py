import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxtune as ft
from flaxtune.config.schedule_spec import serialize_schedule
from flaxtune.config.schema import parse_assignments, parse_config
from flaxtune.config.yaml_io import format_yaml, parse_yaml

GROUPS = ("stem", "layer1", "layer2", "head")
CLEAN_CONFIG = "data: photos\nlr: 1e-3\naugment:\n  crop: 0.5\n"


def parse_config_text(tmp_path, content, *layers):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_config(tmp_path / "c.yaml", *layers)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CONFIG,
        CLEAN_CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN_CONFIG.encode("utf-16"),
        "---\n# comment\ndata: 'photos'\nlr: '0.001'\naugment.crop: .5\n",
    ],
)
def test_encoding_line_endings_and_quoting_do_not_change_a_config(tmp_path, content):
    config = parse_config_text(tmp_path, content)
    assert (config.data, config.lr, config.augment.crop, config.augment.flip) == ("photos", 0.001, 0.5, False)


def test_later_layers_override_only_their_own_keys(tmp_path):
    assignments = parse_assignments(["augment.turns=true", "schedule.decay=5e-1", "lr=2e-3"])
    config = parse_config_text(tmp_path, CLEAN_CONFIG, {"schedule": "discriminative"}, assignments)
    assert (config.augment.crop, config.augment.turns) == (0.5, True)
    assert config.build_schedule(GROUPS) == ft.presets.discriminative(GROUPS, lr=2e-3, decay=0.5)


def test_class_names_that_look_like_numbers_or_booleans_stay_strings(tmp_path):
    config = parse_config_text(tmp_path, "class_weights: {007: 2, 7: 3, no: 4, 1e3: 5}")
    assert config.class_weights == {"007": 2, "7": 3, "no": 4, "1e3": 5}
    assert parse_yaml(format_yaml(["1e3", "089", 1e-8]), "") == ["1e3", "089", 1e-8]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bach_size: 3", "no setting 'bach_size'. The nearest is 'batch_size'"),
        ("augment: {flipp: true}", "'augment.flipp'. The nearest is 'augment.flip'"),
        ("turns: true", "The nearest is 'augment.turns'"),
        ("batch_size: many", "batch_size is 'many'"),
        ("batch_size: 0", "batch_size is 0"),
        ("lr: 0,001", "lr is '0,001'"),
        ("lr: .nan", "lr is"),
        ("augment: {crop: 2}", "crop is 2"),
        ("{batch_size: 8, accumulate: 5}", "must divide batch_size"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("a:\n\tb: 1", "line 2"),
        ("- 1", "key: value"),
        ("data: caf\xe9".encode("latin-1"), "UTF-8"),
        ("data: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("a: " + "[" * 5000, "too large"),
        ("a: &a [*a]", "too large"),
        ("#" * 300_000, "too large"),
        (
            "k0: &k0 [x, x]\n" + "".join(f"k{i + 1}: &k{i + 1} [*k{i}, *k{i}]\n" for i in range(60)),
            "too large",
        ),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_an_invalid_config_raises_an_error_with_the_cause(tmp_path, content, message):
    with pytest.raises(ft.InputError, match=message):
        parse_config_text(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("schedule: gradual", "presets are 'gradual_unfreeze'"),
        ("schedule: {preset: discriminative, decai: 0.5}", "nearest is 'decay'"),
        ("schedule: {preset: full, relative: 'false'}", "true or false"),
        ("schedule: [{rates: {haed: 1e-3}, epochs: 1}]", "no group 'haed'"),
        ("schedule: [{rates: {head: 1e-3}, epoch: 1}]", "nearest is 'epochs'"),
        ("schedule: [{rates: {head: fast}, epochs: 1}]", "phase 0.*'fast'"),
        ("schedule: [{rates: {head: 1}, epochs: 1, curve: cosine}]", "warmup_cosine"),
        ("schedule: [{rates: {head: 1}, epochs: 1}]\nepochs: 3", "adjusts a preset"),
        ("schedule: 3", "keys and values"),
    ],
)
def test_an_invalid_schedule_raises_an_error_with_the_cause(tmp_path, content, message):
    with pytest.raises(ft.InputError, match=message):
        parse_config_text(tmp_path, content).build_schedule(GROUPS)


@pytest.mark.parametrize("name", ft.presets.__all__)
def test_each_preset_can_be_selected_by_name(name):
    options = {} if name == "quick" else {"epochs": 5}
    config = parse_config(None, {"schedule": name} | options)
    groups = (*GROUPS[:-1], "adapters", GROUPS[-1])
    assert config.build_schedule(groups) == getattr(ft.presets, name)(groups, **options)


fractions = st.floats(0, 0.9)
curves = st.none() | st.one_of(
    st.builds(curve_type, fractions)
    for curve_type in (ft.curves.WarmupLinear, ft.curves.WarmupCosine, ft.curves.SlantedTriangle)
)
learning_rates = st.dictionaries(st.sampled_from(GROUPS), st.floats(0, 1), min_size=1)
plateaus = st.none() | st.builds(
    ft.Plateau, st.sampled_from(["loss", "macro_f1"]), st.integers(1, 5), fractions
)
phases = st.one_of(
    st.just(ft.Phase({"head": 0}, solve=True)),
    st.builds(
        ft.Phase,
        learning_rates,
        epochs=st.integers(1, 9),
        curve=curves,
        until=plateaus,
        relative=st.booleans(),
    ),
    st.builds(ft.Phase, learning_rates, steps=st.integers(1, 999), curve=curves),
)


@given(st.builds(ft.Schedule, st.lists(phases, min_size=1, max_size=4), curves))
def test_any_schedule_round_trips_through_yaml(schedule):
    spec = parse_yaml(format_yaml(serialize_schedule(schedule)), "")
    assert parse_config(None, {"schedule": spec}).build_schedule(GROUPS) == schedule
