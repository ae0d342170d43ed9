"""An attack is a function of a trial. To add one, write its file and list it here."""

from collections.abc import Callable

from sapper.image.attacks.fast import fast
from sapper.image.attacks.fgsm import fgsm
from sapper.image.attacks.pgd import pgd
from sapper.image.trial import Trial

Attack = Callable[[Trial], None]

ATTACKS: dict[str, Attack] = {"fgsm": fgsm, "pgd": pgd}
PRESETS: dict[str, Attack] = {"fast": fast}
