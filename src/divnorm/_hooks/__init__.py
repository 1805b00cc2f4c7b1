"""The one way to observe or change what a layer computes.

`record`, the interventions and `adapt` are built on this package. It uses these terms:

- A layer's *activation* is the first floating-point tensor in its output, which may be a tuple or a dict.
- A *tap* is like a forward hook: it sees a layer's activation and may replace it. Unlike a hook, it acts only in the
  thread or asyncio task that attached it, it counts frames, and it leaves its layer on the fused kernels.
- A *chunk* is some consecutive frames of a batch of sequences. A *stream* passes chunks to a model one at a time.
- A *carry* is the object that takes a state into one call of a module and brings the next state out.
- A *folded call* runs a module that knows nothing of time on `[batch * time, ...]`. Each of those frames is a *row*.
- A *site* is a call of a module that `adapt` has put a mechanism after.
- A *layout* says which axes of an activation are the batch and the channels. Layouts are found by *probing*: a dry run
  of the model on two frames, and another on three.

| Module | Job |
| --- | --- |
| `carry` | Passes states in and out of calls, with what the taps remember of a stream. |
| `taps` | Defines taps, and applies them to modules that take sequences. |
| `forward_hooks` | Attaches taps, and reaches the modules inside a user's model through torch's hooks. |
| `outputs` | Finds the tensors in a nested output, and moves their batch axis first and back. |
| `channels` | Follows the channel axis through torch's operations. |
| `probing` | Finds layouts, and whether a model mixes the samples of a batch. |
| `isolation` | Restores a model's modes and attributes, and the global random generators, after a run. |
"""

from divnorm._hooks.carry import Carry, NetworkState, detach, has_tap_memories, map_state, split_carry
from divnorm._hooks.channels import declared_channel_axis, resolve_channel_axis
from divnorm._hooks.forward_hooks import attach_taps, folded_call, is_divnorm_hook, is_site, mark_site
from divnorm._hooks.isolation import evaluating, fork_rng, is_torch_layer, restoring_attributes
from divnorm._hooks.outputs import Layout, activation
from divnorm._hooks.probing import BatchMixing, ModelLayouts, detect_batch_mixing, probe_layouts
from divnorm._hooks.taps import (
    ALL_CALLS,
    OPEN_BLOCKS,
    CallFilter,
    Respond,
    Tap,
    TapMemory,
    apply_taps,
    block_cache,
    call_with_taps,
    channel_axes,
    excuse_taps,
    has_around_tap,
    summary_for_taps,
    suspend_taps,
    taps_are_attached,
    taps_on,
    taps_were_bypassed,
    warm_up,
)

__all__ = [
    "ALL_CALLS",
    "OPEN_BLOCKS",
    "BatchMixing",
    "CallFilter",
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
    "excuse_taps",
    "folded_call",
    "fork_rng",
    "has_around_tap",
    "has_tap_memories",
    "is_divnorm_hook",
    "is_site",
    "is_torch_layer",
    "map_state",
    "mark_site",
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
