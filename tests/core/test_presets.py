"""The schedules that the presets return."""

import dataclasses
import itertools

import jax
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxtune as ft

RESNET_GROUPS = ("stem", "layer1", "layer2", "layer3", "layer4", "head")
LORA_GROUPS = ("adapters/0", "adapters/1", "embed", "body", "head")
DEPTH_PRESET_NAMES = sorted(set(ft.presets.__all__) - {"lora", "quick", "auto"})
SCANNED_PARAMS = {"embed": 0.0, "blocks": {"attn": 0.0, "down": 0.0, "ln1": 0.0}, "head": 0.0}
# The groups under "blocks" are sorted alphabetically, so their depth is unknown.
UNORDERED_GROUPS = ft.by_depth(["embed", "blocks/*", "head"]).groups(SCANNED_PARAMS)


def list_trainable_groups(schedule):
    return [tuple(phase.rates) for phase in schedule.phases]


@pytest.mark.parametrize("name", DEPTH_PRESET_NAMES)
@given(st.integers(1, 15), st.integers(1, 20), st.booleans(), st.booleans())
def test_preset_respects_the_shared_arguments(name, group_count, epochs, relative, solve):
    groups = [f"g{index}" for index in range(group_count)]
    schedule = getattr(ft.presets, name)(groups, epochs=epochs, lr=0.5, relative=relative, solve=solve)
    assert schedule.length(steps_per_epoch=1) == epochs
    assert [phase.solve for phase in schedule.phases] == [solve] + [False] * (len(schedule.phases) - 1)
    for phase in schedule.phases[solve:]:
        assert phase.relative == relative
        assert list(phase.rates) == groups[-len(phase.rates) :]
        assert 0 < min(phase.rates.values()) <= max(phase.rates.values()) <= 0.5


@pytest.mark.parametrize("name", sorted(set(DEPTH_PRESET_NAMES) - {"default"}))
def test_preset_works_with_scheduled(name):
    tx = ft.scheduled(optax.sgd, ft.by_depth(["*"]), getattr(ft.presets, name)(["body", "head"]), 10)
    params = {"body": 1.0, "head": 1.0}
    assert jax.jit(lambda: tx.update(params, tx.init(params))[0])()["head"] < 0


@given(st.integers(2, 15), st.integers(2, 20), st.integers(1, 4))
def test_gradual_unfreeze_and_freeze_out_range_from_the_head_to_all_groups(group_count, epochs, per_phase):
    groups = [f"g{index}" for index in range(group_count)]
    unfreezing = ft.presets.gradual_unfreeze(groups, epochs=epochs, per_phase=per_phase)
    freezing = ft.presets.freeze_out(groups, epochs=epochs, per_phase=per_phase)
    for phases in (unfreezing.phases, freezing.phases[::-1]):
        trainable_counts = [len(phase.rates) for phase in phases]
        assert trainable_counts[0] == 1
        assert trainable_counts[-1] == group_count
        assert trainable_counts == sorted(set(trainable_counts))


@given(st.integers(2, 15), st.integers(2, 20), st.integers(1, 4))
def test_gradual_unfreeze_decays_learning_rates_by_phase_and_depth(group_count, epochs, per_phase):
    groups = [f"g{index}" for index in range(group_count)]
    schedule = ft.presets.gradual_unfreeze(groups, epochs=epochs, per_phase=per_phase)
    for previous_phase, phase in itertools.pairwise(schedule.phases):
        assert all(phase.rates[group] < previous_phase.rates[group] for group in previous_phase.rates)
        assert list(phase.rates.values()) == sorted(set(phase.rates.values()))


def test_gradual_unfreeze_adds_per_phase_groups_after_each_plateau():
    schedule = ft.presets.gradual_unfreeze(
        RESNET_GROUPS, epochs=20, per_phase=2, patience=1, metric="accuracy"
    )
    assert list_trainable_groups(schedule) == [RESNET_GROUPS[-count:] for count in (1, 3, 5, 6)]
    assert {phase.until for phase in schedule.phases} == {ft.Plateau("accuracy", patience=1)}


def test_default_fits_the_head_and_then_fine_tunes_the_last_groups():
    head_phase, fine_tuning_phase = ft.presets.default(RESNET_GROUPS).phases
    assert head_phase.solve
    assert list(head_phase.rates) == ["head"]
    assert fine_tuning_phase.relative
    assert 1 < len(fine_tuning_phase.rates) < len(RESNET_GROUPS)


@pytest.mark.parametrize(
    ("preset", "options", "expected"),
    [
        (ft.presets.full, {}, [RESNET_GROUPS]),
        (ft.presets.linear_probe, {}, [("head",)]),
        (ft.presets.lp_ft, {}, [("head",), RESNET_GROUPS]),
        (ft.presets.lp_ft, {"solve": True}, [("head",), RESNET_GROUPS]),
        (ft.presets.surgical, {"train": ["layer2", "stem"]}, [("stem", "layer2")]),
    ],
)
def test_preset_trains_the_expected_groups(preset, options, expected):
    assert list_trainable_groups(preset(RESNET_GROUPS, **options)) == expected


def test_surgical_rejects_an_unknown_group():
    with pytest.raises(ft.InputError, match=r"no group 'layer_2'\. The nearest are 'layer2'"):
        ft.presets.surgical(RESNET_GROUPS, train=["layer_2"])


def test_auto_runs_default_between_two_kernel_head_phases():
    first_phase, *middle_phases, last_phase = ft.presets.auto(RESNET_GROUPS, epochs=3, top=0.6).phases
    assert (first_phase,) == ft.presets.quick(RESNET_GROUPS).phases
    assert last_phase.wide
    assert last_phase.if_it_pays
    unconditional_phases = [dataclasses.replace(phase, if_it_pays=False) for phase in middle_phases]
    assert unconditional_phases == list(ft.presets.default(RESNET_GROUPS, epochs=3, top=0.6).phases)


@pytest.mark.parametrize("name", [*DEPTH_PRESET_NAMES, "lora", "auto"])
@pytest.mark.parametrize(
    ("groups", "options"), [([], {}), (RESNET_GROUPS, {"epochs": -1}), (RESNET_GROUPS, {"lr": "1e-3"})]
)
def test_invalid_arguments_are_rejected(name, groups, options):
    with pytest.raises(ft.InputError):
        getattr(ft.presets, name)(groups, **options)


@pytest.mark.parametrize("name", ft.presets.__all__)
@pytest.mark.parametrize("groups", [ft.by_depth(["*"]), {"body": 1.0, "head": 1.0}, []])
def test_error_for_invalid_groups_suggests_labels_groups(name, groups):
    with pytest.raises(ft.InputError, match=r"labels\.groups\(params\)"):
        getattr(ft.presets, name)(groups)


@pytest.mark.parametrize("name", DEPTH_PRESET_NAMES)
@given(st.permutations(["a", "b", "c", "d", "e"]), st.integers(1, 6), st.booleans())
def test_multi_group_head_gets_the_learning_rates_of_a_single_last_group(name, groups, epochs, solve):
    preset = getattr(ft.presets, name)
    schedule = preset(groups, head=["a", "b"], epochs=epochs, solve=solve)
    backbone_groups = [group for group in groups if group not in ("a", "b")]
    reference = preset([*backbone_groups, "a"], epochs=epochs, solve=solve)
    expected = [{**phase.rates, "b": phase.rates["a"]} for phase in reference.phases]
    assert [dict(phase.rates) for phase in schedule.phases] == expected


@pytest.mark.parametrize(
    ("groups", "options", "expected"),
    [
        (LORA_GROUPS, {}, [("adapters/0", "adapters/1", "head")]),
        (LORA_GROUPS, {"head": []}, [("adapters/0", "adapters/1")]),
        (LORA_GROUPS, {"head": "embed", "solve": True}, [("embed",), LORA_GROUPS[:3]]),
        (["body", "head", "a", "b"], {"adapters": ["a", "b"]}, [("head", "a", "b")]),
    ],
)
def test_lora_trains_the_adapters_and_the_head(groups, options, expected):
    assert list_trainable_groups(ft.presets.lora(groups, **options)) == expected


def test_lora_requires_adapter_groups():
    with pytest.raises(ft.InputError, match="add_lora"):
        ft.presets.lora(RESNET_GROUPS)


def test_lora_with_solve_requires_a_head():
    with pytest.raises(ft.InputError, match="solve=True requires a head"):
        ft.presets.lora(LORA_GROUPS, head=[], solve=True)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: ft.discriminative_rates(UNORDERED_GROUPS, 0.1),
        lambda: ft.discriminative_rates(UNORDERED_GROUPS[-3:], 0.1),
        lambda: ft.presets.discriminative(UNORDERED_GROUPS),
        lambda: ft.presets.gradual_unfreeze(UNORDERED_GROUPS, decay=1),
        lambda: ft.presets.freeze_out(UNORDERED_GROUPS),
        lambda: ft.presets.surgical(UNORDERED_GROUPS),
        lambda: ft.presets.default(UNORDERED_GROUPS),
        lambda: ft.presets.linear_probe(ft.by_depth(["*"]).groups({"head": 0.0, "stem": 0.0})),
    ],
)
def test_unknown_order_is_rejected_if_learning_rates_depend_on_it(invalid_call):
    with pytest.raises(ft.InputError, match=r"only in alphabetical order.*stacked"):
        invalid_call()


def test_unknown_order_is_accepted_if_learning_rates_do_not_depend_on_it():
    assert list_trainable_groups(ft.presets.lp_ft(UNORDERED_GROUPS)) == [("head",), UNORDERED_GROUPS]
    surgical_schedule = ft.presets.surgical(UNORDERED_GROUPS, train=["blocks/down"])
    assert list_trainable_groups(surgical_schedule) == [("blocks/down",)]
    assert set(ft.discriminative_rates(UNORDERED_GROUPS, 0.1, decay=1).values()) == {0.1}
    groups = ft.by_depth(["*"]).groups({"head": 0.0, "stem": 0.0})
    assert ft.discriminative_rates(groups, 1.0, 0.5, head="head") == {"stem": 0.5, "head": 1.0}


def test_catch_all_group_is_not_the_default_head():
    groups = ft.by_path({"fc": "fc", "rest": "**"}).groups(dict.fromkeys(["stem", "fc", "lora"], 0.0))
    with pytest.raises(ft.InputError, match=r"'rest'.*catch-all"):
        ft.presets.linear_probe(groups)
    assert list(ft.presets.linear_probe(groups, head="fc").phases[0].rates) == ["fc"]
    assert list(ft.presets.full(groups).phases[0].rates) == ["fc", "rest"]


def test_catch_all_group_is_not_the_default_head_of_lora():
    labels = ft.by_path({"adapters": "lora"}, default="base")
    groups = labels.groups(dict.fromkeys(["stem", "fc", "lora"], 0.0))
    with pytest.raises(ft.InputError, match=r"'base'.*catch-all"):
        ft.presets.lora(groups)
    assert list(ft.presets.lora(groups, head=[]).phases[0].rates) == ["adapters"]
