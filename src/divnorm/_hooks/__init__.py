"""The one way to observe or change a layer, scoped by context."""

from divnorm._hooks.carry import Carry, NetworkState, detach, map_state
from divnorm._hooks.carry import divide as split_carry
from divnorm._hooks.carry import has_memories as has_tap_memories
from divnorm._hooks.hooking import is_ours as is_divnorm_hook
from divnorm._hooks.isolation import evaluating, is_torch_layer
from divnorm._hooks.isolation import keeping_generators as fork_rng
from divnorm._hooks.isolation import keeping_state as restoring_attributes
from divnorm._hooks.layouts import Layout, declared_channel_axis
from divnorm._hooks.layouts import channel_axis as resolve_channel_axis
from divnorm._hooks.outputs import activation
from divnorm._hooks.probing import Survey as ModelLayouts
from divnorm._hooks.probing import detect_batch_mixing
from divnorm._hooks.probing import survey as probe_layouts
from divnorm._hooks.taps import OPEN as OPEN_BLOCKS
from divnorm._hooks.taps import Memory as TapMemory
from divnorm._hooks.taps import Respond, Tap, block_cache, channel_axes
from divnorm._hooks.taps import are_attached as taps_are_attached
from divnorm._hooks.taps import attached as attach_taps
from divnorm._hooks.taps import content_with as summary_for_taps
from divnorm._hooks.taps import folded as folded_call
from divnorm._hooks.taps import is_bypassed as taps_were_bypassed
from divnorm._hooks.taps import lead_in as warm_up
from divnorm._hooks.taps import on as taps_on
from divnorm._hooks.taps import stands_in_for as has_around_tap
from divnorm._hooks.taps import suspended as suspend_taps
from divnorm._hooks.taps import tap_output as apply_taps
from divnorm._hooks.taps import through as call_with_taps

__all__ = [
    "OPEN_BLOCKS",
    "Carry",
    "Layout",
    "ModelLayouts",
    "NetworkState",
    "Respond",
    "Tap",
    "TapMemory",
    "activation",
    "apply_taps",
    "attach_taps",
    "block_cache",
    "call_with_taps",
    "channel_axes",
    "declared_channel_axis",
    "detach",
    "detect_batch_mixing",
    "evaluating",
    "folded_call",
    "fork_rng",
    "has_around_tap",
    "has_tap_memories",
    "is_divnorm_hook",
    "is_torch_layer",
    "map_state",
    "probe_layouts",
    "resolve_channel_axis",
    "restoring_attributes",
    "split_carry",
    "summary_for_taps",
    "suspend_taps",
    "taps_are_attached",
    "taps_on",
    "taps_were_bypassed",
    "warm_up",
]
