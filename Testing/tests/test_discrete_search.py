"""Belief propagation against exhaustive search, and the saliency-weighted search on known shifts."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_stacks import create_stack, create_texture
from regsure.elastic import discrete_search
from regsure.elastic.cost_terms import FeatureDifferenceCost
from regsure.elastic.discrete_search import search_displacements
from regsure.elastic.mrf import compute_beliefs, select_best_labels
from regsure.metrics.features import compute_saliency
from regsure.transforms.displacement_field import DisplacementField, build_control_grid


def create_random_mrf(rng, grid_shape, label_shape):
    """Draw unary costs, and label distances with a random weight and offset on each edge."""
    unary_costs, pairwise_costs = rng.random((*label_shape, 1, *grid_shape)), []
    for axis in range(len(grid_shape)):
        edge_shape = (1, *np.subtract(grid_shape, np.arange(len(grid_shape)) == axis))
        differences = [np.subtract.outer(range(n), range(n)).reshape(n, n, *[1] * len(edge_shape)) for n in label_shape]
        pairwise_costs.append(
            [rng.uniform(0.05, 0.3, edge_shape) * np.abs(d + rng.normal(0, 0.5, edge_shape)) for d in differences]
        )
    return unary_costs, pairwise_costs


def compute_all_energies(unary_costs, pairwise_costs, grid_shape, label_shape):
    """Compute the energy of every labelling, with one array axis for each node's flat label."""
    nodes = list(np.ndindex(*grid_shape))
    flat_labels = np.ix_(*[np.arange(np.prod(label_shape))] * len(nodes))
    labels = {node: np.unravel_index(label, label_shape) for node, label in zip(nodes, flat_labels, strict=True)}
    energies = sum(unary_costs[(*labels[node], 0, *node)] for node in nodes)
    for node, axis in itertools.product(nodes, range(len(grid_shape))):
        neighbour = (*node[:axis], node[axis] + 1, *node[axis + 1 :])
        if neighbour in labels:
            for component, cost in enumerate(pairwise_costs[axis]):
                energies = energies + cost[(labels[node][component], labels[neighbour][component], 0, *node)]
    return energies


@given(st.integers(0, 10_000), st.sampled_from([(5, 1), (1, 4), (1, 1, 5)]))
def test_beliefs_on_a_chain_are_the_exact_min_marginals(seed, grid_shape):
    costs = create_random_mrf(np.random.default_rng(seed), grid_shape, (3, 2))
    energies = compute_all_energies(*costs, grid_shape, (3, 2))
    expected = [np.moveaxis(energies, node, 0).reshape(6, -1).min(axis=1) for node in range(energies.ndim)]
    beliefs = compute_beliefs(*costs, iteration_count=1).reshape(6, -1)
    np.testing.assert_allclose(beliefs.T, np.array(expected) - energies.min(), atol=1e-5)


@pytest.mark.parametrize(("grid_shape", "label_shape"), [((2, 3), (3, 2)), ((3, 3), (2, 2)), ((2, 2, 2), (2, 1, 2))])
def test_labels_on_a_grid_are_nearly_optimal(grid_shape, label_shape):
    excess_energies = []
    for seed in range(20):
        costs = create_random_mrf(np.random.default_rng(seed), grid_shape, label_shape)
        energies = compute_all_energies(*costs, grid_shape, label_shape)
        for beliefs in (compute_beliefs(*costs), costs[0]):
            labels = np.ravel_multi_index(tuple(select_best_labels(beliefs, len(label_shape))), label_shape).ravel()
            excess_energies.append(energies[tuple(labels)] / energies.min() - 1)
    with_messages, unary_only = np.reshape(excess_energies, (-1, 2)).T
    assert np.mean(with_messages < 1e-6) >= 0.85
    assert with_messages.mean() < 0.005 < 0.03 < unary_only.mean()


def search_stacks(fixed, moving, saliency, smoothness=1.0):
    """Return the best displacements within 4 voxels, of shape (2, node rows, node columns)."""
    cost = FeatureDifferenceCost.from_stacks(fixed, moving, "correlation")
    identity = DisplacementField.create_identity(build_control_grid(fixed.grid, 2), 1)
    return search_displacements(cost, identity, saliency, 4, smoothness).extract_best_field().vectors[:, 0]


def create_sliding_stacks():
    """Create a pair whose left half is displaced by +3 rows and whose right half by -3."""
    moving = create_texture((60, 60))
    fixed = np.hstack([np.roll(moving[:, :30], -3, 0), np.roll(moving[:, 30:], 3, 0)])
    return create_stack(fixed), create_stack(moving)


def test_the_search_recovers_two_sliding_halves():
    fixed, moving = create_sliding_stacks()
    vectors = search_stacks(fixed, moving, compute_saliency(fixed))[:, 3:-3]
    assert np.abs(vectors[0, :, :7] - 3).mean() < 0.15
    assert np.abs(vectors[0, :, -7:] + 3).mean() < 0.15
    assert np.abs(vectors[1]).mean() < 0.15


def test_only_salient_nodes_have_a_data_cost():
    fixed, moving = create_sliding_stacks()
    saliency = np.broadcast_to(np.linspace(1, 0.9, 60, dtype=np.float32), fixed.values.shape)
    row_displacements = search_stacks(fixed, moving, saliency)[0, 3:-3]
    assert np.abs(row_displacements[:, :7] - 3).mean() < 0.15
    assert row_displacements[:, -7:].min() > -1


@pytest.mark.parametrize("step_column", [22, 38])
def test_sliding_is_placed_at_a_step_in_saliency(step_column, monkeypatch):
    # Only the outer columns have data, so the regulariser alone decides where the field changes.
    monkeypatch.setattr(discrete_search, "DISPLACEMENT_PENALTY", 0.0)
    fixed, moving = create_sliding_stacks()
    columns = np.indices(fixed.values.shape)[2]
    fixed = replace(fixed, mask=((columns < 9) | (columns > 50)).astype(np.float32))
    saliency = np.where(columns < step_column, 0.2, 0.9).astype(np.float32)
    profile = search_stacks(fixed, moving, saliency)[0, 3:-3].mean(axis=0)
    assert np.interp([step_column - 7, step_column + 7], np.linspace(0, 59, len(profile)), profile) == pytest.approx(
        [3, -3], abs=0.7
    )
