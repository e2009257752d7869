//! Runs one task a file, while the calling thread reports progress and may cancel.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, Result, contain};

const TICK: Duration = Duration::from_millis(50);

/// Where indexes are kept, and how many threads build them.
#[derive(Clone, Debug)]
pub struct Workspace {
    pub cache_dir: PathBuf,
    pub threads: usize,
}

/// Told the bytes done and the total, on the calling thread. An error stops the work.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> Result<()>;

/// A task's line to the calling thread.
#[derive(Default)]
pub(crate) struct Watch {
    size: u64,
    done: AtomicU64,
    cancelled: AtomicBool,
}

impl Watch {
    pub fn report(&self, done: u64, total: u64) -> Result<()> {
        let share = done as f64 / total.max(1) as f64;
        self.done.fetch_max((share.min(1.0) * self.size as f64) as u64, Relaxed);
        if self.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// Runs `task` for each of `sizes`. A task returns `None` while another process is doing its work,
/// and is tried again after the rest, so ranks that start together share the files between them.
pub(crate) fn run_all<T: Send>(
    sizes: &[u64],
    threads: usize,
    progress: Progress,
    task: impl Fn(usize, &Watch) -> Result<Option<T>> + Sync,
) -> Result<Vec<T>> {
    let watches: Vec<_> = sizes.iter().map(|&size| Watch { size, ..Watch::default() }).collect();
    let queue = Mutex::new((0..sizes.len()).map(|id| (id, false)).collect::<VecDeque<_>>());
    let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let take = || queue().pop_front();
    let attempt = |id: usize| {
        watches[id].report(0, 1)?;
        contain(|| task(id, &watches[id])).map_err(Error::Worker)?
    };

    thread::scope(|scope| {
        let (sender, receiver) = channel();
        for _ in 0..threads.min(sizes.len()) {
            let sender = sender.clone();
            scope.spawn(move || {
                while let Some((id, was_busy)) = take() {
                    if was_busy {
                        thread::sleep(TICK / 5);
                    }
                    match attempt(id).transpose() {
                        Some(result) => drop(sender.send((id, result))),
                        None => queue().push_back((id, true)),
                    }
                }
            });
        }
        drop(sender);

        let mut results: Vec<_> = sizes.iter().map(|_| None).collect();
        let mut reported = Instant::now();
        let mut gather = || loop {
            match receiver.recv_timeout(TICK) {
                Ok((id, result)) => {
                    results[id] = Some(result?);
                    watches[id].report(1, 1)?;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            if reported.elapsed() >= TICK {
                let done = watches.iter().map(|watch| watch.done.load(Relaxed)).sum();
                progress(done, sizes.iter().sum())?;
                reported = Instant::now();
            }
        };
        let outcome: Result<()> = gather();
        watches.iter().for_each(|watch| watch.cancelled.store(true, Relaxed));
        outcome.map(|()| results.into_iter().flatten().collect())
    })
}
