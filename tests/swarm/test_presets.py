"""`resolve_rule` selects the preset for `rule="auto"`."""

import numpy as np
import pytest

from swarmfit.swarm.presets import resolve_rule
from swarmfit.swarm.rule import COEFFICIENTS

INTERFACES = ("minimize", "optimizer", "network")


@pytest.mark.parametrize(
    ("settings", "dim_count", "is_noisy", "expected"),
    [
        # `expected` lists the rules in the order of INTERFACES.
        ({}, 100, False, "adaptive adaptive elite"),
        ({}, 100, True, "adaptive adaptive noisy"),
        ({}, 101, False, "classic elite elite"),
        ({}, 101, True, "classic noisy noisy"),
        (dict.fromkeys(COEFFICIENTS, "auto"), 5, False, "adaptive adaptive elite"),
        ({"boundary": "clip", "iterations": 9}, 5, False, "adaptive adaptive elite"),
        ({"inertia": 0.5}, 5, False, "classic classic classic"),
        ({"inertia": np.array([0.4, 0.9])}, 101, True, "classic classic classic"),
        ({"cognitive": 0}, 5, False, "classic classic classic"),
        ({"social": 2}, 5, False, "classic classic classic"),
        ({"topology": "ring"}, 5, False, "classic classic classic"),
        ({"clamp": None}, 5, False, "classic classic classic"),
        ({"clamp": 0.1}, 5, False, "classic classic elite"),
        ({"memory": False}, 101, True, "classic classic noisy"),
        ({"schedule": "linear"}, 5, False, "classic classic elite"),
        ({"topology": "elite"}, 5, False, "classic classic elite"),
        ({"topology": "elite", "inertia": 0.5, "clamp": None}, 5, True, "classic classic noisy"),
    ],
)
def test_auto_resolves_per_interface(settings, dim_count, is_noisy, expected):
    actual = [
        resolve_rule("auto", settings, interface, dim_count=dim_count, is_noisy=is_noisy)
        for interface in INTERFACES
    ]
    assert actual == expected.split()


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("rule", ["classic", "elite", "noisy", "adaptive", "module.Rule", object])
def test_explicit_rule_is_returned_unchanged(rule, interface):
    assert resolve_rule(rule, {"inertia": 0.5}, interface, dim_count=101, is_noisy=True) is rule
