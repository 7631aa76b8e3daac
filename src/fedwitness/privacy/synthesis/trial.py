"""A private trial of synthetic images: whether they teach a classifier anything about real ones.

The real ones are held out from the generator. A replaced image then changes either the synthesis or the
trial's count, never both, so each may spend the whole budget.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.privacy.accounting import noise_for_budget
from fedwitness.privacy.synthesis.job import Job, Synthesis
from fedwitness.privacy.synthesis.shards import deal
from fedwitness.randomness import rounded_noise

# Trains on a synthesis alone, and gives each of some images a class without regard to the others.
Classifier = Callable[[Synthesis, Tensor], Tensor]

SENSITIVITY = 3  # of `excess`, in images: one each for the match, its label's count and its answer's count
FEWEST_HELD_OUT, MOST_SHARE = 500, 0.2  # chosen: enough to measure by, and most are left to learn from
PRECISION = 0.015  # the noise in the gain that further held-out images aim at
LEAST_GAIN, LEAST_DEVIATIONS = 0.08, 3  # over chance: worth having, and no accident
FEWEST_MADE = 2000  # for the classifier to learn from, however few are wanted


def tried(job: Job, make: Callable[[Job], Synthesis], classify: Classifier) -> Synthesis:
    """`make(job)` on all but some held-out images, with its `gain` on those. Refuses one at chance."""
    noise = SENSITIVITY * noise_for_budget(job.epsilon, 1, job.delta)
    count = min(max(FEWEST_HELD_OUT, math.ceil(noise / PRECISION)), int(MOST_SHARE * len(job.images)))
    chance = 1 / job.classes
    deviation = math.sqrt(noise**2 + count * chance * (1 - chance)) / count if count else math.inf
    needed = max(LEAST_GAIN, LEAST_DEVIATIONS * deviation)
    if needed > 1 - chance:
        raise InputError(
            f"{len(job.images):,} images are too few to show, at epsilon {job.epsilon:g}, that synthetic "
            "ones teach anything. Nothing was spent. Give more images, or a larger epsilon."
        )
    held_out, rest = deal(len(job.images), 1).flatten().tensor_split([count])
    made = make(
        replace(job, images=job.images[rest], labels=job.labels[rest], count=max(job.count, FEWEST_MADE))
    )
    job.progress(f"trying the result on {count:,} held-out images")
    whole = excess(classify(made, job.images[held_out]), job.labels[held_out], job.classes)
    sigma = SENSITIVITY * count * noise_for_budget(made.guarantee.epsilon, 1, job.delta)
    gain = (whole + int(rounded_noise([1], sigma))) / count**2
    if gain < needed:
        cause = (
            "There are too few images a class for this epsilon."
            if made.mostly_noise
            else "The method keeps only a class's coarse shapes, and these differ too little at this epsilon."
        )
        raise InputError(
            f"The synthetic images teach too little, so none are written. A classifier that learnt from them "
            f"beat chance on {count:,} held-out images by {100 * gain:.0f} points, give or take "
            f"{100 * deviation:.0f}, where {100 * needed:.0f} are needed. {cause} More images, or a larger "
            f"epsilon, may help. This answer has spent epsilon {job.epsilon:g}."
        )
    return replace(made, images=made.images[: job.count], labels=made.labels[: job.count], gain=gain)


def excess(answers: Tensor, labels: Tensor, classes: int) -> int:
    """The right answers beyond those expected of a shuffle of them, times their number to keep it whole."""
    by_chance = answers.bincount(minlength=classes) @ labels.long().bincount(minlength=classes)
    return len(labels) * int((answers == labels).sum()) - int(by_chance)
