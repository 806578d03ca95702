"""Static rules. Each takes the facts about a model and yields steps to keep in fp32, with a reason."""

from __future__ import annotations

from dataclasses import replace

from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep
from onnx_fp16.precision.rules import counting, digits, kernels, levels, quantisation, roots, sums, weights

RULES = (
    quantisation.nothing_to_gain,
    kernels.without_half_kernel,
    kernels.with_broken_kernel,
    quantisation.quantised_values,
    quantisation.quantised_weights,
    weights.vanishing_weights,
    weights.batchnorm_variance,
    weights.folded_scales,
    weights.masks_that_outgrow_the_range,
    counting.shape_arithmetic,
    counting.rounded_values,
    counting.positions,
    counting.output_lengths,
    counting.phases,
    sums.unstable_operators,
    sums.accumulating_scatters,
    sums.long_sums,
    sums.running_totals,
    sums.powers_into_sums,
    sums.sums_until_divided,
    sums.epsilons,
    sums.logs_of_probabilities,
    levels.power_spectra,
    levels.front_ends,
    levels.pooling_products,
    levels.undone_normalisations,
    digits.large_beside_small,
    digits.sampling_coordinates,
    digits.tables_of_offsets,
    digits.differences_of_inputs,
    digits.compared_with_edges,
    roots.cancelling_sums,
)


def apply_rules(facts: Facts) -> dict[str, Keep]:
    """The first rule to keep a step gives its reason, unless a later one needs its weights too."""
    kept: dict[str, Keep] = {}
    for rule in RULES:
        for step, keep in rule(facts):
            if step not in facts.flexible:
                continue
            if step.key not in kept or (keep.exact and not kept[step.key].exact):
                kept[step.key] = keep
            elif keep.all_digits:
                kept[step.key] = replace(kept[step.key], all_digits=True)
    return kept
