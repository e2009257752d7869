use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;
use std::time::Duration;

use arrow_array::cast::AsArray;
use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use tokenstream::{BatchOptions, Order, OrderOptions, Padding, Prefetch, Schedule};

use crate::arrays::{self, Texts, Tokens};
use crate::dataset::Dataset;
use crate::errors::{raise, settings};
use crate::tokenizer::Tokenizer;

/// How long a wait may keep Ctrl-C from being seen.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(serde::Deserialize)]
struct LoaderSettings {
    order: OrderOptions,
    schedule: Schedule,
    columns: Vec<String>,
    prefix: String,
    stored_ids: Option<String>,
    padding: Option<Padding>,
}

#[pyclass(frozen, module = "tokenstream._native")]
pub struct Loader(Arc<tokenstream::Loader>);

#[pymethods]
impl Loader {
    #[new]
    fn new(dataset: &Dataset, tokenizer: Option<&Tokenizer>, json: &str) -> PyResult<Self> {
        let LoaderSettings { order, schedule, columns, prefix, stored_ids, padding } =
            settings(json)?;
        let tokenizer = tokenizer.map(|tokenizer| tokenizer.0.clone());
        let options = BatchOptions { columns, tokenizer, prefix, stored_ids, padding };
        let order = Order::new(&order).map_err(raise)?;
        let loader = tokenstream::Loader::new(dataset.0.clone(), order, schedule, options);
        Ok(Self(Arc::new(loader.map_err(raise)?)))
    }

    fn rows(&self) -> u64 {
        self.0.rows()
    }

    fn epoch_at(&self, position: u64) -> u64 {
        self.0.epoch_at(position)
    }

    fn start_of(&self, epoch: u64) -> u64 {
        self.0.start_of(epoch)
    }

    fn steps(&self, epoch: u64, position: u64) -> Option<u64> {
        self.0.steps(epoch, position)
    }

    fn start(
        &self,
        epoch: u64,
        position: u64,
        threads: usize,
        batches: Option<u64>,
        offset: u64,
        stride: u64,
    ) -> PyResult<Batches> {
        let running = self
            .0
            .start(epoch, position, Prefetch { threads, batches, offset, stride })
            .map_err(raise)?;
        Ok(Batches { running: Some(Mutex::new(running)), process: std::process::id() })
    }
}

/// Row ids, texts, tokens, extra and object columns, the position after the batch, and its epoch.
type Batch<'py> = (
    Bound<'py, PyArray1<i64>>,
    Option<Texts>,
    Option<Tokens<'py>>,
    Vec<Bound<'py, PyAny>>,
    u64,
    u64,
);

#[pyclass(frozen, module = "tokenstream._native")]
pub struct Batches {
    running: Option<Mutex<tokenstream::Batches>>,
    process: u32,
}

#[pymethods]
impl Batches {
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Batch<'py>>> {
        let Some(running) = &self.running else { return Ok(None) };
        let poll = || running.lock().unwrap_or_else(PoisonError::into_inner).poll(PATIENCE);
        let batch = loop {
            match py.detach(poll) {
                Poll::Ready(Some(batch)) => break batch.map_err(raise)?,
                Poll::Ready(None) => return Ok(None),
                Poll::Pending => py.check_signals()?,
            }
        };
        let objects = batch.objects.into_iter().map(|values| arrays::objects(py, values));
        Ok(Some((
            batch.row_ids.into_pyarray(py),
            batch.text.map(|text| Texts(text.as_string().clone())),
            batch.tokens.map(|tokens| arrays::tokens(py, tokens)),
            batch.columns.iter().map(|array| arrays::column(py, array)).chain(objects).collect(),
            batch.end,
            batch.epoch,
        )))
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        // After a fork, a thread that no longer exists may hold a queue's lock for ever.
        if self.process != std::process::id() {
            std::mem::forget(self.running.take());
        }
    }
}
