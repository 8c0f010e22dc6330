"""Makes a session take one candidate or another from a kernel family's list."""

import contextlib
from unittest import mock

from gpurt.backends.cuda import select


@contextlib.contextmanager
def forcing(family_name, is_wanted):
    """Makes plans use the first candidate that `is_wanted`, if any. Yields the list of those used."""
    ranking, taken = select.ranked_candidates, []

    def rigged(family, problem, target):
        candidates = ranking(family, problem, target)
        wanted = [each for each in candidates if family.name == family_name and is_wanted(each)][:1]
        taken.extend(wanted)
        return wanted or candidates

    with mock.patch.object(select, "ranked_candidates", rigged):
        yield taken


def for_every_candidate(family_name, check):
    """Calls `check`, which makes and runs a session, once for each candidate that it is offered."""
    offered = {}
    with forcing(family_name, offered.setdefault):
        check()  # on the estimate
    assert offered, f"no {family_name} kernel was chosen"
    for candidate in list(offered)[1:]:
        with forcing(family_name, candidate.__eq__) as taken:
            try:
                check()
            except BaseException as failure:
                failure.add_note(f"with {candidate}")
                raise
        assert taken
    return list(offered)
