//! Runs one task a file, while the calling thread reports progress and may cancel.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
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
/// The total is zero for work that is not counted in bytes.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> Result<()>;

/// What all tasks share with the calling thread.
#[derive(Default)]
struct Board {
    done: AtomicU64,
    cancelled: AtomicBool,
}

/// A task's line to the calling thread.
#[derive(Default)]
pub(crate) struct Watch {
    size: u64,
    done: AtomicU64,
    board: Arc<Board>,
}

impl Watch {
    pub fn report(&self, done: u64, total: u64) -> Result<()> {
        let share = done as f64 / total.max(1) as f64;
        let done = (share.min(1.0) * self.size as f64) as u64;
        self.board.done.fetch_add(done.saturating_sub(self.done.fetch_max(done, Relaxed)), Relaxed);
        if self.board.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// Runs `task` for each of `items`, with no progress to show but with the chance to cancel.
pub(crate) fn run_each<I: Sync, T: Send>(
    items: &[I],
    threads: usize,
    progress: Progress,
    task: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    run_all(&vec![0; items.len()], threads, progress, |number, _| task(&items[number]).map(Some))
}

/// Runs `task` for each of `sizes`. A task returns `None` while another process is doing its work,
/// and is tried again after the rest, so ranks that start together share the files between them.
pub(crate) fn run_all<T: Send>(
    sizes: &[u64],
    threads: usize,
    progress: Progress,
    task: impl Fn(usize, &Watch) -> Result<Option<T>> + Sync,
) -> Result<Vec<T>> {
    let (board, total) = (Arc::new(Board::default()), sizes.iter().sum());
    let watch = |&size| Watch { size, done: AtomicU64::new(0), board: board.clone() };
    let watches: Vec<_> = sizes.iter().map(watch).collect();
    let queue = Mutex::new((0..sizes.len()).map(|id| (id, 0u64)).collect::<VecDeque<_>>());
    let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let take = || queue().pop_front();
    let attempt = |id: usize| {
        watches[id].report(0, 1)?;
        contain(|| task(id, &watches[id])).map_err(Error::Worker)?
    };

    thread::scope(|scope| {
        let (sender, receiver) = channel();
        for _ in 0..threads.min(sizes.len()) {
            let (sender, board) = (sender.clone(), &board);
            scope.spawn(move || {
                while let Some((id, times_busy)) = take() {
                    // By the second try, the other process has usually finished.
                    if times_busy > 1 {
                        thread::sleep(TICK / 5);
                    }
                    match attempt(id).transpose() {
                        Some(Err(Error::Cancelled)) if board.cancelled.load(Relaxed) => return,
                        Some(result) => drop(sender.send((id, result))),
                        None => queue().push_back((id, times_busy + 1)),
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
                progress(board.done.load(Relaxed), total)?;
                reported = Instant::now();
            }
        };
        let outcome: Result<()> = gather();
        board.cancelled.store(true, Relaxed);
        outcome.map(|()| results.into_iter().flatten().collect())
    })
}
