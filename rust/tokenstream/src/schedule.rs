//! Which positions of the global order a rank takes at each step.

use std::ops::Range;

use serde::Deserialize;

use crate::order::Order;

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Schedule {
    pub batch_size: u64,
    pub rank: u64,
    pub world_size: u64,
    /// `None` never ends, and its batches span epochs.
    pub epochs: Option<u64>,
    pub drop_last: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Step {
    /// This rank's slice of the global batch.
    pub positions: Range<u64>,
    /// The epoch in which the global batch begins.
    pub epoch: u64,
    /// The position after the whole global batch.
    pub end: u64,
}

impl Schedule {
    /// The same schedule, with its epochs counted from `first`.
    pub(crate) fn beginning_at(self, first: u64) -> Self {
        Self { epochs: self.epochs.map(|epochs| first + epochs), ..self }
    }

    /// How many steps are left at position `from`, unless there is no end.
    pub(crate) fn steps(&self, order: &Order, from: u64) -> Option<u64> {
        let (rows, passes) = order.passes(self.epochs?);
        let later_passes = passes.checked_sub(from / rows + 1);
        let steps = |later: u64| self.steps_in(rows - from % rows) + later * self.steps_in(rows);
        Some(later_passes.map_or(0, steps))
    }

    /// Step number `step` of a stream that stands at position `from`, unless it has ended by then.
    pub(crate) fn step(&self, order: &Order, from: u64, step: u64) -> Option<Step> {
        let global = self.batch_size * self.world_size;
        let Some(epochs) = self.epochs else {
            return Some(self.share(order, from + step * global, global));
        };
        let (rows, passes) = order.passes(epochs);
        let steps_in = |rows| self.steps_in(rows);
        let (pass, offset) = match step.checked_sub(steps_in(rows - from % rows)) {
            None => (from / rows, from % rows + step * global),
            Some(later) => {
                let skipped = later.checked_div(steps_in(rows))?;
                (from / rows + 1 + skipped, later % steps_in(rows) * global)
            }
        };
        (pass < passes).then(|| self.share(order, pass * rows + offset, global.min(rows - offset)))
    }

    fn steps_in(&self, rows: u64) -> u64 {
        let global = self.batch_size * self.world_size;
        if self.drop_last { rows / global } else { rows.div_ceil(global) }
    }

    fn share(&self, order: &Order, start: u64, rows: u64) -> Step {
        let (each, extra) = (rows / self.world_size, rows % self.world_size);
        let edge = |rank: u64| start + rank * each + rank.min(extra);
        let positions = edge(self.rank)..edge(self.rank + 1);
        Step { positions, epoch: order.epoch_at(start), end: start + rows }
    }
}
