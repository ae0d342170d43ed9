from sapper.api.running import PathLike, run_and_report
from sapper.image.audit import ImageAudit, Method
from sapper.image.data import ImageDataSource, open_images
from sapper.image.loading import ImageModelSource, PerChannel, load_image_model
from sapper.image.norms import make_ball
from sapper.report.result import Report
from sapper.run.errors import require_positive
from sapper.run.gates import gates_from
from sapper.run.modules import borrowed


def audit_image(
    model: ImageModelSource,
    data: ImageDataSource,
    *,
    eps: float | str,
    norm: str = "linf",
    out: PathLike | None = None,
    preset: str | None = None,
    attack: str | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    min_robust: float | None = None,
    min_clean: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    time_budget: float | None = None,
    progress: bool = True,
) -> Report:
    """Measure a classifier's accuracy under changes of at most `eps`. See `sapper audit image`.

    `model` may also be a module or a factory, and `data` a pair of images and labels. A module
    runs where it is, unless `device` or `dtype` asks for a copy. Bad input raises `InputError`.
    """
    require_positive(limit=limit, time_budget=time_budget)
    seed = int(seed)
    ball, method = make_ball(norm, eps), Method.named(preset, attack)
    gates = gates_from(min_robust=min_robust, min_clean=min_clean)
    loaded = load_image_model(model, mean=mean, std=std, device=device, dtype=dtype)
    images = open_images(data, loaded, limit=limit, seed=seed)
    with borrowed(loaded.module):
        audit = ImageAudit(loaded, images, ball, method, seed)
        return run_and_report(audit, out, gates, time_budget, progress)
