"""The one way in to both methods."""

from collections.abc import Callable

from torch import Tensor

from fedwitness.privacy.synthesis.datalens.recipe import DataLensRecipe
from fedwitness.privacy.synthesis.datalens.training import train_datalens
from fedwitness.privacy.synthesis.job import Job, Synthesis
from fedwitness.privacy.synthesis.mixture.recipe import MixtureRecipe
from fedwitness.privacy.synthesis.mixture.training import fit_mixture
from fedwitness.privacy.synthesis.trial import Classifier, tried

Recipe = MixtureRecipe | DataLensRecipe


def synthesize(
    images: Tensor,
    labels: Tensor,
    classes: int,
    epsilon: float,
    delta: float = 1e-5,
    *,
    count: int | None = None,
    device: str = "cpu",
    progress: Callable[[str], None] = lambda text: None,
    recipe: Recipe | None = None,
    classify: Classifier | None = None,
) -> Synthesis:
    """`count` labelled images, (epsilon, delta)-private towards replacing one of `images` and its label.

    `images` is uint8 NCHW. Its shape and `classes` are public. Each call spends the budget anew.
    The kind of `recipe` picks the method, which by default is the mixture. With `classify`, the result
    is tried on held-out images within the same budget, and refused if it is no better than chance.
    """
    count = max(len(images), classes) if count is None else count
    job = Job(images, labels, classes, epsilon, delta, count, device, progress)

    def make(job: Job) -> Synthesis:
        if isinstance(recipe, DataLensRecipe):
            return train_datalens(job, recipe)
        return fit_mixture(job, recipe or MixtureRecipe())

    return tried(job, make, classify) if classify and classes > 1 else make(job)
