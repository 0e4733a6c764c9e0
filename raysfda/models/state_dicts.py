"""Strict loading of state dicts, and the mapping between an imported network's keys and `Classifier`'s."""

from torch import Tensor, nn

from raysfda.errors import InputError, format_names

StateDict = dict[str, Tensor]

_COUNTER_SUFFIX = "num_batches_tracked"  # Checkpoints from before torch 0.4.1 lack these.


def find_mismatches(expected: StateDict, state: StateDict) -> dict[str, list[str]]:
    """Return the keys that prevent loading `state` in place of `expected`, by kind of mismatch."""
    mismatches = {
        "Missing keys": sorted(key for key in expected.keys() - state.keys() if not key.endswith(_COUNTER_SUFFIX)),
        "Unexpected keys": sorted(state.keys() - expected.keys()),
        "Shape mismatches": [key for key in expected if key in state and expected[key].shape != state[key].shape],
    }
    return {kind: keys for kind, keys in mismatches.items() if keys}


def load_state_dict_strictly(network: nn.Module, state: StateDict, name: str, remedy: str) -> None:
    """Load `state`, or raise an InputError with the keys that do not match the architecture `name`, and `remedy`."""
    expected = network.state_dict()
    if mismatches := find_mismatches(expected, state):
        details = " ".join(f"{kind}: {format_names(keys, 3)}." for kind, keys in mismatches.items())
        raise InputError(f"The weights do not match the architecture {name}. {details} {remedy}")
    network.load_state_dict(expected | state)


def _map_output_keys(output_layers: list[str]) -> dict[str, str]:
    """Return `Classifier`'s key for each key of a network's final linear layers."""
    return {
        f"{layer}.{tensor}": f"classifier.{index}.{tensor}" if len(output_layers) > 1 else f"classifier.{tensor}"
        for index, layer in enumerate(output_layers)
        for tensor in ("weight", "bias")
    }


def to_classifier_state(network_state: StateDict, output_layers: list[str]) -> StateDict:
    """Rename the keys of a network to `Classifier`'s. A 1x1 convolution in `output_layers` becomes a matrix."""
    output_keys = _map_output_keys(output_layers)
    state = {f"backbone.{key}": tensor for key, tensor in network_state.items() if key not in output_keys}
    for key in output_keys.keys() & network_state.keys():
        tensor = network_state[key]
        state[output_keys[key]] = tensor.flatten(1) if tensor.dim() > 2 else tensor
    return state


def to_network_state(classifier_state: StateDict, output_layers: list[str]) -> StateDict:
    """Invert the renaming of `to_classifier_state`."""
    network_keys = {key: network_key for network_key, key in _map_output_keys(output_layers).items()}
    network_keys |= {key: key.removeprefix("backbone.") for key in classifier_state if key.startswith("backbone.")}
    return {network_keys[key]: tensor for key, tensor in classifier_state.items() if key in network_keys}
