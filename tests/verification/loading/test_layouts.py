"""A conversion that changes no value must give back every matrix, exactly, whatever it does to the layout."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedwitness.errors import InputError
from fedwitness.verification.loading import selection, suspect_from_tensors


def near(state, noise=0.2):
    """A template that is not the suspect, so a search that handed it back would fail."""
    generator = torch.Generator().manual_seed(1)
    return {
        name: t + noise * t.std(correction=0) * torch.randn(t.shape, generator=generator)
        if t.is_floating_point()
        else t
        for name, t in state.items()
    }


def anonymous(tensors, seed=0):
    """The tensors in a random order, under names that say nothing."""
    chance = random.Random(seed)
    return {f"{chance.getrandbits(48):x}": t.contiguous() for t in chance.sample(tensors, len(tensors))}


def assert_found(tensors, truth, vectors=True):
    (state,) = suspect_from_tensors(anonymous(tensors), near(truth)).states.values()
    for name, tensor in truth.items():
        if tensor.ndim > 1 or (vectors and tensor.ndim):
            assert torch.equal(state[name], tensor), name


HEADS, GROUPS, SIZE, WIDTH = 8, 2, 8, 64


def transformer(groups=GROUPS, blocks=3):
    torch.manual_seed(0)
    rows = {"q": HEADS * SIZE, "k": groups * SIZE, "v": groups * SIZE, "o": WIDTH, "gate": 96, "up": 96}
    layers = [
        {n: nn.Linear(WIDTH, r) for n, r in rows.items()} | {"down": nn.Linear(96, WIDTH)}
        for _ in range(blocks)
    ]
    return nn.ModuleList(map(nn.ModuleDict, layers)).state_dict()


def per_block(convert):
    """A converter of the state, from one of a block's weights or of its biases."""

    def converted(state):
        blocks = [
            {
                name.split(".")[1]: t
                for name, t in state.items()
                if name.startswith(block) and name.endswith(leaf)
            }
            for block in "012"
            for leaf in ("weight", "bias")
        ]
        return [tensor for block in blocks for tensor in convert(**block)]

    converted.__name__ = convert.__name__
    return converted


def interleaved(parts, groups):
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def rotary(rows):
    return rows.unflatten(0, (-1, 2, SIZE // 2)).transpose(1, 2).flatten(0, 2)


@per_block
def phi3(q, k, v, o, gate, up, down):
    return torch.cat([q, k, v]), o, torch.cat([gate, up]), down


@per_block
def falcon(q, k, v, o, gate, up, down):
    return interleaved([q, k, v], GROUPS), o, interleaved([gate, up], len(up)), down


@per_block
def meta(q, k, v, o, gate, up, down):
    return rotary(q), rotary(k), v, o, gate, up, down


@per_block
def gpt2(q, k, v, o, gate, up, down):
    return [tensor.t() for tensor in (torch.cat([q, k, v]), o, gate, up, down)]


@per_block
def flax(q, k, v, o, gate, up, down):
    into_heads = [tensor.t().unflatten(-1, (-1, SIZE)) for tensor in (q, k, v)]
    return *into_heads, o.t().unflatten(0, (-1, SIZE)) if o.ndim > 1 else o, gate.t(), up.t(), down.t()


@per_block
def megatron(q, k, v, o, gate, up, down):
    """Two ranks. Each has whole groups of heads, half of each MLP's units, and their columns."""
    by_rows = interleaved([rotary(q), rotary(k), v], GROUPS), interleaved([gate, up], 2)
    by_columns = [part for each in (o, down) for part in (each.chunk(2, 1) if each.ndim > 1 else [each])]
    return [part for each in by_rows for part in each.chunk(2)] + by_columns


def halves(state):
    return [part for tensor in state.values() for part in tensor.chunk(2)]


def scanned(state):
    """Flax's scan and MaxText stack each weight of all the blocks."""
    names = [name[2:] for name in state if name.startswith("0.")]
    return [torch.stack([state[f"{block}.{name}"].t() for block in "012"], -1) for name in names]


@pytest.mark.parametrize("convert", [phi3, falcon, meta, gpt2, flax, megatron, scanned])
def test_a_transformer_in_another_code_bases_layout(convert):
    state = transformer()
    strangers = [torch.randn(64, 64), torch.randn(200, 64), torch.randn(3, 96, 64)]
    assert_found([*convert(state), *strangers], state, vectors=convert is not scanned)


def test_a_fused_matrix_that_was_cut_up():
    apart = transformer(groups=HEADS)
    fused = {block: interleaved([apart[f"{block}.{n}.weight"] for n in "qkv"], HEADS) for block in "012"}
    assert_found(list(apart.values()), fused)


@pytest.mark.parametrize("turned", [False, True])
def test_stacked_experts_as_a_tensor_each(turned):
    torch.manual_seed(0)
    state = {"gate_up": torch.randn(12, 48, 32), "down": torch.randn(12, 32, 24)}
    each = [*state["gate_up"].flatten(0, 1).chunk(24), *state["down"]]
    assert_found([tensor.T if turned else tensor for tensor in each], state)


ORDERS = {"Keras": (2, 3, 1, 0), "MLX": (0, 2, 3, 1), "TFLite's depthwise": (1, 2, 3, 0)}


@pytest.mark.parametrize("order", ORDERS)
def test_a_channels_last_port_with_its_flattened_map(order, template):
    def ported(name, tensor):
        if name == "fc.weight":
            tensor = tensor.unflatten(1, (8, 9)).transpose(1, 2).flatten(1)
        return tensor.permute(ORDERS[order]) if tensor.ndim == 4 else tensor.t()

    assert_found([ported(*each) for each in template.items()], template)


def test_mirrored_kernels_and_a_patch_embedding_that_became_dense():
    torch.manual_seed(0)
    state = {
        "up": torch.randn(12, 8, 4, 4),
        "patches": torch.randn(48, 3, 4, 4),
        "mix": torch.randn(20, 48, 1, 1),
    }
    up, patches, mix = state.values()
    assert_found(
        [up.flip(2, 3).permute(2, 3, 0, 1), patches.permute(2, 3, 1, 0).flatten(0, 2), mix[..., 0, 0].T],
        state,
    )


@pytest.mark.parametrize("layout", ["Keras GRU", "Flax", "TensorFlow 1"])
def test_recurrent_gates(layout):
    torch.manual_seed(0)
    state = (nn.GRU if "GRU" in layout else nn.LSTM)(20, 24, num_layers=2, bias=False).state_dict()
    gates = [tensor.split(24) for tensor in state.values()]
    tensors = {
        "Keras GRU": lambda: [torch.cat([z, r, n]).T for r, z, n in gates],
        "Flax": lambda: [gate.T for each in gates for gate in each],
        # Here the gates are in another order, and both weights of a layer lie side by side.
        "TensorFlow 1": lambda: [
            torch.cat([torch.cat([i, g, f, o]) for i, f, g, o in gates[at : at + 2]], 1).T for at in (0, 2)
        ],
    }
    assert_found(tensors[layout](), state)


def test_all_the_parameters_in_one_vector(template):
    assert_found(
        [nn.utils.parameters_to_vector(t for t in template.values() if t.ndim)], template, vectors=False
    )


def test_one_tower_and_one_rank():
    state = transformer()
    rank = [t.chunk(2)[0] for name, t in state.items() if name.startswith("1.") and t.ndim > 1]
    (found,) = suspect_from_tensors(anonymous(rank), near(state)).states.values()
    assert list(found) == [name for name in state if name.startswith("1.") and name.endswith("weight")]
    for name in found:
        half = len(state[name]) // 2
        assert torch.equal(found[name][:half], state[name][:half]) and not found[name][half:].any()


@pytest.mark.parametrize("convert", [lambda state: list(state.values()), phi3, gpt2, halves])
@pytest.mark.parametrize("apart", [0.1, 0.001])
def test_blocks_that_began_as_clones_are_told_apart(convert, apart):
    """torch's TransformerEncoder copies one layer. Where values hardly differ, the file's order decides."""
    first = transformer(blocks=1)
    unmarked = {
        f"{b}{n[1:]}": t + apart * t.std() * torch.randn_like(t) for b in "012" for n, t in first.items()
    }
    state = {n: t + 0.1 * (1 + int(n[0])) * t.std() * torch.randn_like(t) for n, t in unmarked.items()}
    tensors = convert(state)
    suspect = suspect_from_tensors(anonymous(tensors) if apart > 0.01 else {"list": tensors}, unmarked)
    (found,) = suspect.states.values()
    assert all(torch.equal(found[name], tensor) for name, tensor in state.items() if tensor.ndim > 1)


def test_scaled_rows_and_columns_in_a_fused_and_pruned_copy():
    state = transformer()
    changed = {name: t * (t.abs() > t.abs().median()) for name, t in state.items()}
    scaled = {
        n: t
        * torch.randn(len(t), 1).exp()
        * (2 * torch.randn(t.shape[1], generator=torch.Generator().manual_seed(0))).exp()
        if t.ndim > 1
        else t
        for n, t in changed.items()
    }
    (found,) = suspect_from_tensors(anonymous(phi3(scaled)), near(state)).states.values()
    assert all(torch.equal(found[name], tensor) for name, tensor in scaled.items() if tensor.ndim > 1)


@settings(max_examples=25)
@given(st.data())
def test_any_cut_of_any_turn(data):
    """Matrices are joined along one axis, cut anywhere along it, and each part is turned at random."""
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    line = data.draw(st.sampled_from([(48,), (130,), (8, 3, 3), (12, 5)]))
    state = {
        str(at): torch.randn(rows, *line)
        for at, rows in enumerate(data.draw(st.lists(st.integers(8, 90), min_size=1, max_size=3)))
    }
    whole = torch.cat(list(state.values()))
    cuts = sorted(data.draw(st.sets(st.sampled_from(range(4, len(whole) - 3, 4)), max_size=3)))
    turn = st.permutations(range(whole.ndim))
    assert_found([part.permute(data.draw(turn)) for part in whole.tensor_split(cuts)], state)


def test_the_public_model_beside_a_shuffled_copy_does_not_displace_it():
    public = transformer()
    shuffled = {
        n: t[torch.randperm(len(t))][..., torch.randperm(t.shape[-1])] for n, t in near(public).items()
    }
    states = suspect_from_tensors(shuffled | anonymous(list(public.values())), public).states.values()
    for state, truth in zip(states, (shuffled, public), strict=True):
        assert all(torch.equal(state[name], tensor) for name, tensor in truth.items() if tensor.ndim > 1)


def test_swapped_names_mislead_nobody():
    state = transformer()
    swapped = {name.translate(str.maketrans("012", "120")): tensor for name, tensor in state.items()}
    (found,) = suspect_from_tensors(swapped, near(state)).states.values()
    torch.testing.assert_close(dict(found), dict(state), rtol=0, atol=0)


def test_two_square_weights_of_one_module_are_no_adapter():
    torch.manual_seed(0)
    ours, theirs = (nn.ModuleDict({"cell": nn.RNN(16, 16)}) for _ in range(2))
    suspect = suspect_from_tensors(theirs.state_dict(prefix="module."), ours.state_dict())
    assert suspect.adapters == {"module": {}} and not suspect.states["module"].missing


def test_decoys_use_up_the_search_and_not_the_machine(monkeypatch):
    state = transformer()
    tensors = anonymous([*phi3(state), *torch.randn(300, 64, 64)])
    assert not suspect_from_tensors(tensors, near(state)).states["model"].missing
    monkeypatch.setattr(selection, "_EFFORT", 10_000_000)
    suspect = suspect_from_tensors(tensors, near(state))
    assert "0.down.weight" in suspect.states["model"] and "2.up.weight" not in suspect.states["model"]
    assert any("too many other tensors" in note for note in suspect.notes)


SHAPES = st.lists(st.sampled_from([1, 1, 2, 3, 4, 8, 40]), max_size=3)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(SHAPES, st.sampled_from(["weight", "bias", "running_var"])), min_size=1, max_size=6),
    st.data(),
)
def test_odd_shapes_are_placed_or_refused_but_never_taken_for_damage(layers, data):
    torch.manual_seed(0)
    state = {f"{at // 2}.{leaf}": torch.randn(shape) for at, (shape, leaf) in enumerate(layers)}
    edits = [
        lambda t: t,
        torch.flatten,
        lambda t: t.transpose(0, -1),
        lambda t: torch.stack([t, t]),
        torch.Tensor.long,
    ]
    tensors = {name: data.draw(st.sampled_from(edits))(tensor) for name, tensor in state.items()}
    try:
        states = suspect_from_tensors(tensors, state).states.values()
    except InputError as error:
        assert "damaged" not in str(error)
    else:
        assert all(each[name].shape == each.shape(name) for each in states for name in each)
