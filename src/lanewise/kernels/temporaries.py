"""Temporaries: arrays in scratch through which a call's data passes where no one kernel can take it all the way.

    temporaries = Temporaries(plan_copy, traits)
    source = temporaries.copy_of(blocked_input, "a plain copy of a blocked input")
    result = temporaries.stand_in_for(packed_output, "a 4-bit result, a byte an element")
    schedule = temporaries.around(plan(source, result))  # copy in, the plan's launches, copy out

The plan in the middle may use scratch from byte 0, and have temporaries of its own. How much it takes is known only
afterwards. So until `around` puts them behind it, temporaries lie in a slot that nothing else has:

    scratch   | the most that the plan or a copy takes | source | result |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count

from lanewise.blocks.scratch import SPACING, Scratch
from lanewise.core.dtypes import DType
from lanewise.core.integers import round_up
from lanewise.core.traits import Traits
from lanewise.core.view import SCRATCH, View
from lanewise.ir import Address, Entry, Launch, Pass, Schedule, Temporary

_unused_slots = count(SCRATCH - 1, -1)


def is_temporary(view: View) -> bool:
    return view.slot <= SCRATCH


class Temporaries:
    """The temporaries of one schedule, and the copies before and after it.

    A `purpose` is for the printed plan, and says in a user's words what the temporary holds. An `order` lists the axes
    from the outermost, and is row-major by default. `plan_copy` is passed in since copies use temporaries themselves.
    """

    def __init__(self, plan_copy: Callable[[View, View, Traits], Schedule], traits: Traits) -> None:
        self._plan_copy, self._traits = plan_copy, traits
        self._scratch = Scratch(next(_unused_slots))
        self._made: list[Temporary] = []
        self._before: list[Schedule] = []
        self._after: list[Schedule] = []

    def array(self, dtype: DType, shape: Sequence[int], purpose: str, order: Sequence[int] | None = None) -> View:
        """A dense array full of junk, which counts as written once and read once. 4-bit elements have a byte each."""
        view = self._scratch.array(dtype, shape, order)
        self._made.append(Temporary(purpose, view.size * view.dtype.bytes))
        return view

    def copy_of(self, view: View, purpose: str, order: Sequence[int] | None = None, dtype: DType | None = None) -> View:
        """A temporary that is filled from `view` beforehand."""
        copy = self.array(dtype or view.dtype, view.shape, purpose, order)
        self._before.append(self._plan_copy(view, copy, self._traits))
        return copy

    def stand_in_for(
        self, view: View, purpose: str, order: Sequence[int] | None = None, dtype: DType | None = None
    ) -> View:
        """A temporary that is converted into `view` afterwards. It may have a stand-in of its own."""
        stand_in = self.array(dtype or view.dtype, view.shape, purpose, order)
        self._after.insert(0, self._plan_copy(stand_in, view, self._traits))
        return stand_in

    def around(self, schedule: Schedule) -> Schedule:
        """The copies in, the schedule, and the copies out."""
        if not self._made:
            return schedule
        whole = Schedule.chain([*self._before, schedule, *self._after])
        base = round_up(whole.scratch_bytes, SPACING)
        return Schedule(
            tuple([self._placed(launch, base) for launch in whole.launches]),
            base + self._scratch.size,
            (*self._made, *whole.temporaries),
            (*[Pass(made.size, made.size) for made in self._made], *whole.passes),
        )

    def _placed(self, launch: Launch, base: int) -> Launch:
        def place(entry: Entry) -> Entry:
            if isinstance(entry, Address) and entry.slot == self._scratch.slot:
                return Address(SCRATCH, base + entry.offset)
            return entry

        return launch._replace(
            arguments={name: list(map(place, entries)) for name, entries in launch.arguments.items()}
        )
