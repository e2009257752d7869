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
    pub(crate) fn steps_left(&self, order: &Order, from: u64) -> Option<u64> {
        let epochs = order.epoch_at(from)..self.epochs?;
        let steps =
            |epoch| self.steps_in(order.start_of(epoch + 1) - order.start_of(epoch).max(from));
        if order.is_mixture() || epochs.is_empty() {
            return Some(epochs.map(steps).sum());
        }
        Some(steps(epochs.start) + (epochs.end - epochs.start - 1) * self.steps_in(order.rows()))
    }

    /// The steps of a stream that stands at position `from`.
    pub(crate) fn steps_from(self, from: u64) -> Steps {
        Steps { schedule: self, rest: from..from, first: 0 }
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

/// Finds steps by their numbers, which must not decrease. In a finite stream, none spans two epochs.
pub(crate) struct Steps {
    schedule: Schedule,
    /// The positions of the epoch that was last reached, and the number of the first step in them.
    rest: Range<u64>,
    first: u64,
}

impl Steps {
    /// Step number `step`, unless the stream has ended by then.
    pub fn get(&mut self, order: &Order, step: u64) -> Option<Step> {
        let schedule = self.schedule;
        let global = schedule.batch_size * schedule.world_size;
        let Some(epochs) = schedule.epochs else {
            return Some(schedule.share(order, self.rest.start + step * global, global));
        };
        loop {
            let Range { start, end } = self.rest;
            let next = self.first + schedule.steps_in(end - start);
            if step < next {
                let start = start + (step - self.first) * global;
                return Some(schedule.share(order, start, global.min(end - start)));
            }
            let epoch = Some(order.epoch_at(end)).filter(|&epoch| epoch < epochs)?;
            (self.rest, self.first) = (end..order.start_of(epoch + 1), next);
        }
    }
}
