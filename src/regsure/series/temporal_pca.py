"""The data term of a series: probabilistic PCA of the voxels' time curves.

Each time curve is a combination of a few temporal components, shared by the whole image, plus noise. A frame's
reference image is its projection on these components, and the cost is the Mahalanobis norm of the residual. An
intensity change along a component is therefore not attributed to motion.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from ..core.parallel import map_in_threads, split_rows
from ..images.grid import Grid
from ..images.smoothing import compute_gradient, smooth_array
from ..images.volume import Volume
from ..metrics.features import apply_high_pass
from ..transforms.displacement_field import DisplacementField, broadcast_per_axis, resample_aligned
from .frames import select_frames

# These were tuned on the perfusion phantoms and the MOLLI kidney series.
_MAX_COMPONENT_COUNT, _COMPONENTS_PER_FRAME = 12, 0.75
_HIGH_PASS_SIGMA_VOXELS = 1.7  # Broader intensity changes, such as coil shading, are filtered out.
_ENERGY_SIGMA_VOXELS, _RESIDUAL_SIGMA_VOXELS = 2.0, 1.5  # Windows of the local signal energy and the local residual.
_ROBUST_COST_SCALE = 0.4  # Fraction of the mean squared residual at which a region's weight is halved.
_POOLING_SIGMA = 0.5  # In control point spacings: the window over which a control point sums its voxels.

_COVARIANCE_VOXEL_COUNT = 20_000  # Voxels from which the temporal covariance is estimated. Bounds the time.


@dataclass(frozen=True, eq=False)
class TemporalBasis:
    """A probabilistic PCA model of the time curves.

    Attributes
    ----------
    components : ndarray, shape (frames, k)
        Orthonormal temporal components.
    signal_fractions : ndarray, shape (k,)
        The fraction of each component's variance that is not noise.
    noise_variance : float
        The variance along all other directions.
    """

    components: np.ndarray
    signal_fractions: np.ndarray
    noise_variance: float

    @classmethod
    def from_covariance(cls, covariance: np.ndarray) -> TemporalBasis:
        """Fit the model to the ``covariance`` (frames, frames) of the time curves."""
        variances, components = (array[..., ::-1] for array in np.linalg.eigh(covariance))
        rank = min(_MAX_COMPONENT_COUNT, max(1, int(_COMPONENTS_PER_FRAME * len(variances))))
        noise_variance = float(variances[rank:].mean() + 1e-4 * variances.mean() + 1e-12)
        signal_fractions = 1 - noise_variance / np.maximum(variances[:rank], noise_variance)
        return cls(components[:, :rank], signal_fractions, noise_variance)

    def compute_precision(self) -> np.ndarray:
        """Return the inverse (frames, frames) of the model's covariance."""
        projection = self.components * self.signal_fractions @ self.components.T
        return (np.eye(len(projection)) - projection) / self.noise_variance

    def compute_prediction_weights(self) -> np.ndarray:
        """Return the matrix (frames, frames) whose row ``t`` predicts frame ``t`` from the other frames."""
        precision = self.compute_precision()
        return np.asarray(np.eye(len(precision)) - precision / np.diag(precision)[:, None])


@dataclass(frozen=True, eq=False)
class SeparableHessian:
    """The Gauss-Newton Hessian of the cost, approximated as a Kronecker product at each control point.

    Attributes
    ----------
    temporal : ndarray, shape (frames, frames)
    spatial : ndarray, shape (d, d, *control_grid.shape)
    """

    temporal: np.ndarray
    spatial: np.ndarray

    def compute_structure_weights(self) -> np.ndarray:
        """Return a weight for each control point, uniform where there are edges and near 0 elsewhere; the sum is 1."""
        trace = np.einsum("ii...->...", self.spatial) + np.float32(1e-12)
        weights = trace / (trace + trace.mean())
        return np.asarray(weights / weights.sum())


class TemporalPcaCost:
    """The cost of a stack of ``frames`` under their displacement fields. It holds two copies of the stack.

    Call ``fit_basis`` with a field before the other methods.
    """

    def __init__(self, frames: Volume) -> None:
        self.grid = frames.grid
        self._frames = frames
        self._chunks = split_rows(frames.values.shape)
        self._filtered, self._aligned = np.empty_like(frames.values), np.empty_like(frames.values)
        for chunk in self._chunks:
            self._filtered[chunk] = apply_high_pass(select_frames(frames, chunk), _HIGH_PASS_SIGMA_VOXELS)
        self._gains = np.array([1 / (frame.std() + 1e-9) for frame in self._filtered], np.float32)
        self._voxel_weights = np.ones(self.grid.shape, np.float32)
        self._mask_fraction = 1.0 if frames.mask is None else float(frames.mask.mean()) + 1e-9
        self._covariance = np.eye(len(frames.values))
        self.basis = TemporalBasis.from_covariance(self._covariance)

    def fit_basis(self, field: DisplacementField, *, update_weights: bool) -> None:
        """Warp the frames by ``field`` and fit ``basis`` to them, after recomputing the voxel weights if asked."""

        def warp_chunk(chunk: slice) -> None:
            gains = self._gains[chunk].reshape(-1, *[1] * self.grid.dimension)
            warped = field.select_layers(chunk).warp_stack(self._filtered[chunk], self.grid)
            np.multiply(warped, gains, out=self._aligned[chunk])

        map_in_threads(warp_chunk, self._chunks)
        if update_weights:
            self._voxel_weights = self._compute_voxel_weights(field)
        stride = max(1, self.grid.size // _COVARIANCE_VOXEL_COUNT) | 1
        curves = self._aligned.reshape(len(self._aligned), -1)[:, ::stride] * self._voxel_weights.ravel()[::stride]
        self._covariance = (curves @ curves.T).astype(np.float64) / (curves.shape[1] * self._mask_fraction)
        self.basis = TemporalBasis.from_covariance(self._covariance)

    def linearise_cost(
        self, field: DisplacementField, *, with_hessian: bool
    ) -> tuple[np.ndarray, SeparableHessian | None]:
        """Return the negative gradient of the cost, shaped like ``field.vectors``, and the Hessian if asked."""
        grid, control_grid, basis = self.grid, field.control_grid, self.basis
        frame_count, inverse_spacing = len(self._aligned), broadcast_per_axis(1 / grid.spacing)
        scores = basis.components.T.astype(np.float32) @ self._aligned.reshape(frame_count, -1)
        weight = self._compute_robust_weights(scores)
        loadings = (basis.components * basis.signal_fractions).astype(np.float32)
        voxels_per_control_point = float(np.prod(control_grid.spacing / grid.spacing))
        descent = np.empty_like(field.vectors)
        tensors = np.empty((grid.dimension, *descent.shape), np.float32) if with_hessian else None

        def pool_voxels(values: np.ndarray) -> np.ndarray:
            return resample_aligned(values, grid, control_grid, _POOLING_SIGMA)

        def linearise_chunk(chunk: slice) -> None:
            reference = np.einsum("tk,kn->tn", loadings[chunk], scores).reshape(-1, *grid.shape)
            gradient = compute_gradient(reference, grid.dimension)
            gradient *= inverse_spacing
            residual = np.subtract(reference, self._aligned[chunk], out=reference)
            residual *= weight
            descent[:, chunk] = pool_voxels(gradient * residual)
            if tensors is not None:
                for i, j in itertools.combinations_with_replacement(range(grid.dimension), 2):
                    tensors[i, j, chunk] = tensors[j, i, chunk] = pool_voxels(gradient[i] * gradient[j] * weight)

        map_in_threads(linearise_chunk, self._chunks)
        descent *= np.float32(voxels_per_control_point / basis.noise_variance)
        descent *= field.compute_overlap_weights(grid, self._frames.valid_fraction)
        if tensors is None:
            return descent, None
        score_gradients = compute_gradient(scores.reshape(-1, *grid.shape), grid.dimension) * inverse_spacing
        score_gradients = (score_gradients * np.sqrt(weight)).swapaxes(0, 1).reshape(len(scores), -1)
        temporal = loadings @ (score_gradients @ score_gradients.T / grid.size) @ loadings.T
        temporal = temporal + 1e-12 * np.eye(frame_count)
        spatial = _average_structure_tensors(tensors, np.diag(temporal), control_grid)
        return descent, SeparableHessian(voxels_per_control_point * temporal, spatial)

    def equalise_noise(self) -> None:
        """Rescale each frame part of the way toward the median residual variance, so a noisy frame has less weight."""
        precision = self.basis.compute_precision()
        variances = np.einsum("ts,ts->t", precision @ self._covariance, precision) / np.diag(precision) + 1e-12
        self._gains *= (variances / np.median(variances)).clip(0.5, 2) ** -0.25

    def compute_match_scores(self) -> np.ndarray:
        """Return the correlation (frames,) of each frame with its prediction from the other frames."""
        weights = self.basis.compute_prediction_weights()
        cross_covariance = weights @ self._covariance
        prediction_variances = np.einsum("ts,ts->t", cross_covariance, weights).clip(0)
        normalisation = np.sqrt(prediction_variances * np.diag(self._covariance))
        return np.asarray(np.diag(cross_covariance) / (normalisation + 1e-12))

    def predict_frames(self, field: DisplacementField) -> np.ndarray:
        """Predict the intensities of each frame, at the corrected position, from the other frames under ``field``."""
        weights = (self.basis.compute_prediction_weights() * self._gains / self._gains[:, None]).astype(np.float32)
        aligned = field.warp_stack(self._frames.values, self.grid)
        return (weights @ aligned.reshape(len(aligned), -1)).reshape(aligned.shape)

    def _compute_voxel_weights(self, field: DisplacementField) -> np.ndarray:
        """Normalise the local contrast, and exclude voxels that are masked out or that some frames lack."""
        energy = self._smooth_values(np.einsum("t...,t...->...", self._aligned, self._aligned), _ENERGY_SIGMA_VOXELS)
        overlap = field.compute_overlap_weights(self.grid, self._frames.valid_fraction).mean(axis=0)
        overlap = resample_aligned(overlap, field.control_grid, self.grid)
        weights = overlap**4 * np.sqrt(len(self._aligned) / (energy + energy.mean() + 1e-9))
        return np.asarray(weights if self._frames.mask is None else weights * self._frames.mask[0])

    def _compute_robust_weights(self, scores: np.ndarray) -> np.ndarray:
        """Return the squared voxel weights, lowered where the component ``scores`` (k, voxels) fit badly."""
        curves = self._aligned.reshape(len(self._aligned), -1)
        fractions = self.basis.signal_fractions.astype(np.float32)
        explained = np.einsum("k,kn,kn->n", fractions * (2 - fractions), scores, scores)
        squared_residual = (np.einsum("tn,tn->n", curves, curves) - explained).clip(0).reshape(self.grid.shape)
        local_cost = self._smooth_values(squared_residual * self._voxel_weights**2, _RESIDUAL_SIGMA_VOXELS)
        relative_cost = local_cost * self._mask_fraction / (local_cost.mean() + 1e-20)
        return np.asarray(self._voxel_weights**2 * (1 + _ROBUST_COST_SCALE) / (_ROBUST_COST_SCALE + relative_cost))

    def _smooth_values(self, values: np.ndarray, sigma_voxels: float) -> np.ndarray:
        return smooth_array(values, sigma_voxels * self.grid.spacing.min() / self.grid.spacing)


def _average_structure_tensors(tensors: np.ndarray, frame_scales: np.ndarray, control_grid: Grid) -> np.ndarray:
    """Average ``tensors`` (d, d, frames, ...) over the frames, in place after division by ``frame_scales``.

    The mean is raised where a few frames have much stronger edges, so that their steps do not overshoot.
    """
    tensors /= frame_scales.astype(np.float32).reshape(-1, *[1] * control_grid.dimension)
    traces = np.einsum("ii...->...", tensors)
    return np.asarray(tensors.mean(axis=2) * np.sqrt(traces.max(axis=0) / (traces.mean(axis=0) + 1e-9)))
