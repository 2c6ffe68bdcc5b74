"""The result of a groupwise registration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..confidence.verdict_rules import collect_findings
from ..core.errors import InputError
from ..core.lazy_sequence import LazySequence
from ..core.table import Cell, Table
from ..core.verdict import Finding, FindingCode, Verdict
from ..files.names import build_file_stems
from ..files.records import Record, decode_grid, encode_grid
from ..images.grid import Grid
from ..images.segment_metadata import get_output_suffix
from ..labels.probability_maps import LabelProbabilities
from ..outputs.descriptors import ImageOutput, Output, ScalarMapOutput, Summary, TableOutput, ViewerOutput
from ..outputs.formatting import format_verdict_counts
from ..outputs.viewer.content import PlacedImage, ViewerContent, ViewerFrame, ViewerLabels
from . import group_scores
from .base import Result
from .estimate_source import (
    ErrorOutputs,
    build_estimate,
    compute_typical_radius,
    get_inverse,
    get_transform,
    list_estimate_files,
)
from .group_member import Member
from .linear import LinearEstimate, LinearResult
from .overlap import Overlap
from .pair import PairOutputConfig
from .quality import ModelQuality
from .stored import StoredResult
from .transform_estimate import DEFAULT_LEVEL, TransformEstimate

TEMPLATE_FILES = ("template.nii.gz", "variance.nii.gz", "coverage.nii.gz")
MAX_SUMMARY_FINDINGS = 10  # In the printed summary. The table of images has all.
MAX_REPORTED_POSES = 12  # With more members, the report leaves the table of parameters to its file.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GroupResult(Result):
    """The result of `register_group` and `extend_group`. Points are in LPS mm.

    Images and deformable transforms are built or read at each access, so a cohort need not fit in memory.

    Attributes
    ----------
    model : str
        ``"elastic"``, ``"rigid"`` or ``"affine"``.
    grid : Grid
        The grid of the template.
    template_images : sequence of SimpleITK.Image
        `template`, `variance` and `coverage`.
    members : tuple of Member
        Each image's verdict and edge agreement, in the order of the input.
    findings : tuple of Finding
        Those findings of the members that are not ``ok``. Their values include ``member_index``.
    atlas : LabelProbabilities or None
        With label maps: ``atlas.probability(label)`` and ``atlas.most_likely``, on the template's grid.
    atlas_map_count : int
        The number of label maps that the atlas averages.
    overlap_before, overlap_after : Overlap or None
        With label maps: their overlap at the poses of their headers, and in template space.
    quality : ModelQuality or None
        The scores of the appearance model, if they were requested.
    saves_aligned, output_config
        The options that select the outputs.

    Examples
    --------
    >>> group = regsure.register_group(["fixed.nii.gz", "moving.nii.gz"], "rigid")
    >>> group.estimates[0].error_radius([group.grid.centre]).shape
    (1,)
    """

    FORMAT_NAME = "group"
    FORMAT_VERSION = 2

    model: str
    grid: Grid
    template_images: Sequence[sitk.Image]
    members: tuple[Member, ...]
    atlas: LabelProbabilities | None = None
    atlas_map_count: int = 0
    overlap_before: Overlap | None = None
    overlap_after: Overlap | None = None
    quality: ModelQuality | None = None
    saves_aligned: bool = False
    output_config: PairOutputConfig = field(default_factory=PairOutputConfig)

    def __post_init__(self) -> None:
        object.__setattr__(self, "findings", _collect_member_findings(self.members))

    @cached_property
    def template(self) -> sitk.Image:
        """The weighted mean of the aligned images, in the median of their intensity units."""
        return self.template_images[0]

    @cached_property
    def variance(self) -> sitk.Image:
        """The variance of the aligned images, once their intensity scales are matched."""
        return self.template_images[1]

    @cached_property
    def coverage(self) -> sitk.Image:
        """The number of images that cover each voxel. Each image's weight falls to 0 at its border."""
        return self.template_images[2]

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each image."""
        return tuple(member.name for member in self.members)

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """The verdict of each image. ``verdict`` is the worst of them."""
        return tuple(member.verdict for member in self.members)

    @property
    def outliers(self) -> tuple[str, ...]:
        """The names of the images that agree far less than the others, or that were left out of the template."""
        return tuple(member.name for member in self.members if member.outlier)

    @property
    def estimates(self) -> Sequence[TransformEstimate]:
        """Each image's transform with its error: ``estimates[i].error_radius(points)`` takes template points."""
        return self._map_members(lambda member: build_estimate(member.estimate_source, self.grid, member.findings))

    @property
    def transforms(self) -> Sequence[sitk.Transform]:
        """For each image, the transform from template points to its points."""
        return self._map_members(lambda member: get_transform(member.estimate_source))

    @property
    def inverses(self) -> Sequence[sitk.Transform]:
        """For each image, the transform from its points to template points."""
        return self._map_members(lambda member: get_inverse(member.estimate_source))

    @property
    def images(self) -> Sequence[sitk.Image]:
        """The input images. A loaded result does not have them."""
        return self._map_members(Member.load_image)

    @property
    def aligned(self) -> Sequence[sitk.Image]:
        """Each image on the template's grid, in its own pixel type."""
        return self._map_members(lambda member: member.load_aligned(self.grid, self.output_config.interpolation))

    @cached_property
    def poses(self) -> tuple[LinearResult, ...] | None:
        """For the rigid and the affine model, each image's pose with its parameter intervals."""
        estimates = [member.estimate_source for member in self.members]
        return tuple(LinearResult.from_estimate(item) for item in estimates if isinstance(item, LinearEstimate)) or None

    def intervals(self, level: float = DEFAULT_LEVEL) -> np.ndarray:
        """Compute the confidence limits of each pose about the mean pose: shape (images, p, 2), in radians and mm."""
        if self.poses is None:
            raise InputError(
                "The elastic model has no parameter intervals. Use `estimates[i].error_radius`, or a linear model."
            )
        return np.array([pose.intervals(level) for pose in self.poses])

    def build_member_table(self) -> Table:
        """Tabulate each image's verdict, edge agreement and typical error radius."""
        columns = [
            "image",
            "verdict",
            "outlier",
            "in_template",
            "edge_agreement",
            "overlap",
            "error_radius_mm",
            "reasons",
        ]
        rows: list[list[Cell]] = []
        for member, radius in zip(self.members, self._typical_radii, strict=True):
            flags = ["yes" if flag else "no" for flag in (member.outlier, member.in_template)]
            reasons = " ".join(member.reasons)
            rows.append([member.name, member.verdict, *flags, member.agreement, member.overlap, radius, reasons])
        return Table(columns, rows)

    def build_summary(self) -> Summary:
        notes, values = [], {"min_edge_agreement": min(member.agreement for member in self.members)}
        if (omitted_count := len(self.findings) - MAX_SUMMARY_FINDINGS) > 0:
            notes.append(f"{omitted_count} more findings are in the table of images.")
        if self.overlap_before is not None and self.overlap_after is not None:
            values |= {"dice_before": self.overlap_before.dice, "dice_after": self.overlap_after.dice}
            notes.append("Dice of the labels: {dice_before:.3f} before, {dice_after:.3f} after.".format(**values))
        if self.quality is not None:
            values |= {"specificity": self.quality.specificity, "generalisation": self.quality.generalisation}
            notes.append("Specificity {specificity:.4g}, generalisation {generalisation:.4g}.".format(**values))
        details: dict[str, Cell] = {"Images in the template": sum(member.in_template for member in self.members)}
        if self.poses is not None:
            diagnostics = self.poses[0].diagnostics
            details |= {
                "Metric": diagnostics.metric,
                "Final metric": diagnostics.final_metric,
                "Spacing of the finest level, mm": diagnostics.spacing,
            }
        return Summary(
            title=f"Groupwise {self.model} registration",
            headline=f"{len(self.members)} images: {format_verdict_counts(self.verdicts)}",
            verdict=self.verdict,
            findings=self.findings[:MAX_SUMMARY_FINDINGS],
            notes=notes,
            values=values,
            details=details,
        )

    def list_outputs(self) -> list[Output]:
        deviation_map = ScalarMapOutput(
            title="Template",
            description="The standard deviation of the aligned images, once their intensity scales are matched.",
            legend="Standard deviation",
            load=lambda: sitk.Sqrt(self.variance),
        )
        outputs: list[Output] = [ViewerOutput(title="Template", load=self._build_viewer_content), deviation_map]
        if not self.output_config.transform_only:
            template_file, variance_file, coverage_file = TEMPLATE_FILES
            outputs += [
                ImageOutput(file_name=template_file, key="template", is_background=True, load=lambda: self.template),
                ScalarMapOutput(file_name=variance_file, key="variance", legend="Variance", load=lambda: self.variance),
                ImageOutput(file_name=coverage_file, load=lambda: self.coverage),
            ]
        outputs += self._error_outputs.list_outputs()
        outputs.append(TableOutput(file_name="images.csv", key="images", title="Images", load=self.build_member_table))
        for member_outputs in self._list_member_outputs():
            outputs += member_outputs.values()
        if (poses := self.poses) is not None:
            pose_table = TableOutput(
                file_name="poses.csv",
                key="poses",
                title="Poses" if len(poses) <= MAX_REPORTED_POSES else None,
                description="From template points to image points, along the LPS axes, about the mean pose.",
                load=lambda: self._join_tables([pose.parameter_table(self.output_config.level) for pose in poses]),
                load_ras=lambda: self._join_tables(
                    [pose.build_compact_ras_table(self.output_config.level) for pose in poses]
                ),
            )
            outputs.append(pose_table)
        if self.overlap_before is not None and self.overlap_after is not None:
            overlap_table = TableOutput(
                file_name=group_scores.OVERLAP_FILE,
                key="overlap",
                title="Label overlap",
                description="The generalised overlap of all pairs of label maps.",
                load=partial(group_scores.build_overlap_table, self.overlap_before, self.overlap_after),
            )
            outputs.append(overlap_table)
        if self.atlas is not None and not self.output_config.transform_only:
            outputs += group_scores.list_atlas_outputs(self.atlas)
        return outputs

    def render_report(self) -> str:
        from ..outputs.group_report import render_agreement_section
        from ..outputs.report import render_report

        agreements = [member.agreement for member in self.members]
        section = render_agreement_section(self.names, agreements, [member.outlier for member in self.members])
        return render_report(self.build_summary(), self.list_outputs(), [section])

    def to_record(self) -> Record:
        members = [
            member.to_record(self.output_config.level) | {role: output.file_name for role, output in outputs.items()}
            for member, outputs in zip(self.members, self._list_member_outputs(), strict=True)
        ]
        pose_record = {} if self.poses is None else self.poses[0].encode_estimate()
        has_atlas = self.atlas is not None and not self.output_config.transform_only
        return {
            "model": self.model,
            "outliers": self.outliers,
            **{key: pose_record.get(key) for key in ("metric", "final_metric", "parameter_names", "centre")},
            "template_grid": encode_grid(self.grid),
            **self.output_config.to_record(),
            "images": members,
            "atlas": group_scores.encode_atlas(self.atlas) if has_atlas and self.atlas else None,
            "atlas_map_count": self.atlas_map_count,
            "overlap_before": self.overlap_before and self.overlap_before.to_record(),
            "overlap_after": self.overlap_after and self.overlap_after.to_record(),
            "quality": self.quality and self.quality.to_record(),
        }

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> GroupResult:
        if "template_grid" in record:
            grid = decode_grid(record["template_grid"])
        else:  # Version 1.
            grid = Grid.from_image(stored.read_image(TEMPLATE_FILES[0]))
        members = tuple(Member.from_record(entry, record, grid, stored) for entry in record["images"])
        names = [member.name for member in members]
        before, after = (
            record[f"overlap_{stage}"] and group_scores.decode_overlap(record[f"overlap_{stage}"], stage, grid, stored)
            for stage in ("before", "after")
        )
        return cls(
            model=record["model"],
            grid=grid,
            template_images=LazySequence(len(TEMPLATE_FILES), partial(_read_template_image, stored)),
            members=members,
            atlas=record["atlas"] and group_scores.decode_atlas(record["atlas"], grid, stored),
            overlap_before=before,
            overlap_after=after,
            quality=record["quality"] and group_scores.decode_quality(record["quality"], names),
            atlas_map_count=record.get(
                "atlas_map_count", sum(member.in_template for member in members) if record["atlas"] else 0
            ),
            saves_aligned=any(member.has_aligned_image for member in members),
            output_config=PairOutputConfig.from_record(record),
        )

    @cached_property
    def _error_outputs(self) -> ErrorOutputs:
        return ErrorOutputs(
            item_name="image",
            names=self.names,
            sources=[member.estimate_source for member in self.members],
            is_usable=[member.in_template for member in self.members],
            grid=self.grid,
            config=self.output_config,
        )

    @cached_property
    def _typical_radii(self) -> list[float | None]:
        return [compute_typical_radius(member.estimate_source, self.output_config.level) for member in self.members]

    @cached_property
    def _aligned_suffixes(self) -> list[str | None]:
        """The file suffix of each aligned image that is an output. It depends on the image's metadata."""
        return [
            get_output_suffix(load_image()) if self.saves_aligned and load_image is not None else None
            for load_image in (member.read_image or member.read_aligned for member in self.members)
        ]

    def _build_viewer_content(self) -> ViewerContent:
        frames = []
        for member in self.members:
            name, image = member.name, PlacedImage(member.read_aligned or self.template)
            if member.read_image is not None:
                image = PlacedImage(member.read_image, partial(get_transform, member.estimate_source))
            elif member.read_aligned is None:
                name = f"{name} (not saved)"
            frames.append(ViewerFrame(name, image, verdict=member.verdict, caption=f"agreement {member.agreement:.2f}"))
        risks = [(-member.verdict.rank, member.agreement) for member in self.members]
        return ViewerContent(
            fixed=self.template,
            frames=frames,
            labels=[] if self.atlas is None else [ViewerLabels("atlas", PlacedImage(self.atlas.most_likely))],
            risk_order=sorted(range(len(risks)), key=risks.__getitem__),
            fixed_name="template",
            moving_name="image",
        )

    def _map_members[Item](self, create_item: Callable[[Member], Item]) -> Sequence[Item]:
        return LazySequence(len(self.members), lambda index: create_item(self.members[index]))

    def _list_member_outputs(self) -> list[Mapping[str, Output]]:
        """List each member's outputs, by their keys in its record."""
        member_outputs: list[Mapping[str, Output]] = []
        for index, (member, stem) in enumerate(zip(self.members, build_file_stems(self.names), strict=True)):
            outputs = list_estimate_files(member.estimate_source, stem)
            display: dict[str, Any] = {"grid": self.grid, "source_index": index, "findings": member.findings}
            outputs["transform"] = replace(outputs["transform"], key=f"{member.name} transform", **display)
            if (suffix := self._aligned_suffixes[index]) is not None:
                load_aligned = partial(self.aligned.__getitem__, index)
                outputs["aligned"] = ImageOutput(
                    file_name=f"aligned/{stem}{suffix}", key=f"{member.name} aligned", load=load_aligned
                )
            member_outputs.append(outputs)
        return member_outputs

    def _join_tables(self, tables: Sequence[Table]) -> Table:
        """Concatenate one table for each member, with its name in a first column."""
        rows = [[name, *row] for name, table in zip(self.names, tables, strict=True) for row in table.rows]
        return Table(["image", *tables[0].columns], rows)


def _collect_member_findings(members: Sequence[Member]) -> tuple[Finding, ...]:
    """Return the members' findings that are not ``ok``, the failures first, or else one that says so."""
    findings = [
        replace(
            finding,
            message=f"{member.name} ({finding.severity}): {finding.message}",
            values={**finding.values, "member_index": index},
        )
        for index, member in enumerate(members)
        for finding in member.findings
        if finding.severity is not Verdict.OK
    ]
    if findings:
        return collect_findings(findings)
    agreement = min(member.agreement for member in members)
    message = f"Every image's edge agreement with the others is {agreement:.2f} or more (1 is perfect, 0 is chance)."
    return (Finding(FindingCode.GROUP_MATCH, Verdict.OK, message, {"agreement": agreement}),)


def _read_template_image(stored: StoredResult, index: int) -> sitk.Image:
    return stored.read_image(TEMPLATE_FILES[index])
