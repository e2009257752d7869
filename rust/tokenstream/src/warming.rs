//! Reads small data into the system's cache in order, which beats fetching it row by row.

use std::sync::{Arc, Weak};
use std::thread;

use crate::hints::{physical_memory, will_read};
use crate::table::Table;

/// A run seldom gets through larger data, and should not pay for all of it.
const MAX_BYTES: u64 = 4 << 30;
/// About what a disk reads in order in the time that one row at random takes.
const BYTES_PER_SEEK: u64 = 32 << 10;
/// The most that Linux, as usually set up, takes advice about at once.
const STEP: u32 = 128 << 10;

/// Dropping it stops the thread.
pub(crate) struct Warming {
    /// What is yet to be started on.
    tables: Option<Arc<[Table]>>,
    wanted: Arc<()>,
}

impl Warming {
    /// It does something only if that pays for a rank that reads `rows` of the `tables` per epoch.
    pub fn new(tables: &Arc<[Table]>, rows: u64) -> Self {
        let most = MAX_BYTES.min(physical_memory() / 4).min(rows.saturating_mul(BYTES_PER_SEEK));
        let pays = (1..=most).contains(&tables.iter().map(bytes_of).sum());
        Self { tables: pays.then(|| tables.clone()), wanted: Arc::new(()) }
    }

    pub fn start(&mut self) {
        if let Some(tables) = self.tables.take() {
            let watch = Arc::downgrade(&self.wanted);
            let _ = thread::Builder::new()
                .name("tokenstream".into())
                .spawn(move || warm(&tables, &watch));
        }
    }
}

/// Of the file that the rows are read from; none if it is too small to matter.
fn bytes_of(table: &Table) -> u64 {
    let bytes = table.unfiltered.header.copy_bytes.unwrap_or(table.stamp.size);
    if bytes > STEP.into() { bytes } else { 0 }
}

fn warm(tables: &[Table], watch: &Weak<()>) -> Option<()> {
    for table in tables.iter().filter(|table| bytes_of(table) > 0) {
        let file = table.open_rows().ok()?;
        for offset in (0..bytes_of(table)).step_by(STEP as usize) {
            watch.upgrade()?;
            will_read(&file, offset, STEP);
        }
    }
    Some(())
}
