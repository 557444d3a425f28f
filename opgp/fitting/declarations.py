"""How files hold the record of a search."""

from ..saving import declare
from . import Search, Trial

declare(Search)
declare(Trial)
