//! Numbered jobs, run ahead on several threads and received in order.

use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use crate::error::{Error, Result, contain};

/// Thread `t` of `n` runs jobs `t`, `t + n`, ... into a queue of its own, so reading the queues in
/// turn restores the order. Dropping the pipeline never waits: each thread ends at its next send.
pub(crate) struct Pipeline<T> {
    queues: Vec<Receiver<Result<T>>>,
    turn: usize,
}

impl<T: Send + 'static> Pipeline<T> {
    /// Starts one worker per thread. A worker returns `None` for a job past the last, and keeps at
    /// most `depth` results waiting, besides the one in its hands.
    pub fn start<W>(threads: usize, depth: usize, mut new_worker: impl FnMut() -> W) -> Result<Self>
    where
        W: FnMut(u64) -> Option<Result<T>> + Send + 'static,
    {
        let mut queues = Vec::with_capacity(threads);
        for first_job in 0..threads as u64 {
            let (sender, receiver) = sync_channel(depth);
            let mut work = new_worker();
            let run = move || {
                for job in (first_job..).step_by(threads) {
                    let outcome = contain(|| work(job));
                    match outcome.unwrap_or_else(|panic| Some(Err(Error::Worker(panic)))) {
                        Some(result) => {
                            if sender.send(result).is_err() {
                                return;
                            }
                        }
                        None => return,
                    }
                }
            };
            let thread = thread::Builder::new().name("tokenstream".into());
            thread.spawn(run).map_err(|error| Error::Worker(error.to_string()))?;
            queues.push(receiver);
        }
        Ok(Self { queues, turn: 0 })
    }

    pub fn poll(&mut self, patience: Duration) -> Poll<Option<Result<T>>> {
        match self.queues[self.turn].recv_timeout(patience) {
            Ok(result) => {
                self.turn = (self.turn + 1) % self.queues.len();
                Poll::Ready(Some(result))
            }
            Err(RecvTimeoutError::Disconnected) => Poll::Ready(None),
            Err(RecvTimeoutError::Timeout) => Poll::Pending,
        }
    }
}

impl<T: Send + 'static> Iterator for Pipeline<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Poll::Ready(item) = self.poll(Duration::MAX) {
                return item;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_arrive_in_order_and_a_panic_becomes_an_error() {
        let worker = |job| {
            assert_ne!(job, 7, "seven");
            (job < 10).then_some(Ok(job))
        };
        let results: Vec<_> = Pipeline::start(3, 1, || worker).unwrap().collect();
        assert!(matches!(&results[7], Err(Error::Worker(cause)) if cause.contains("seven")));
        let jobs: Vec<_> = results.into_iter().flatten().collect();
        assert_eq!(jobs, [0, 1, 2, 3, 4, 5, 6, 8, 9]);
    }
}
