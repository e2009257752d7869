//! Turns steps into batches, ahead of the consumer.

use std::iter::StepBy;
use std::ops::RangeFrom;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;

use crate::columns::{Column, Kind};
use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::objects::Object;
use crate::order::Order;
use crate::pipeline::Pipeline;
use crate::reader::Reader;
use crate::schedule::{Schedule, Step};
use crate::tokenize::{Encoder, Padding, Tokenizer, Tokens};
use crate::warming::Warming;

/// What the batches that wait may take, unless their number is given.
const PREFETCH_BYTES: u64 = 32 << 20;
/// Small batches are handed over several at a time, since waking a thread costs as much as
/// reading a dozen rows.
const HANDOVER_ROWS: u64 = 512;

#[derive(Clone, Default)]
pub struct BatchOptions {
    /// Extra columns, from those that the dataset was opened with.
    pub columns: Vec<String>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// Goes before each text when it is tokenised.
    pub prefix: String,
    /// A column that already holds the ids, without special tokens, that `tokenizer` would give.
    pub stored_ids: Option<String>,
    /// How ids are laid out. Without it, batches have none.
    pub padding: Option<Padding>,
}

pub struct Batch {
    pub row_ids: Vec<i64>,
    /// Large strings, unless the main column holds token ids.
    pub text: Option<ArrayRef>,
    pub tokens: Option<Tokens>,
    pub columns: Vec<ArrayRef>,
    /// The values of each object column that the dataset was opened with.
    pub objects: Vec<Vec<Object>>,
    /// The epoch in which the global batch begins.
    pub epoch: u64,
    /// The position of the stream once this batch is consumed; the same on every rank.
    pub end: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Prefetch {
    pub threads: usize,
    /// About how many batches to keep ready.
    pub batches: Option<u64>,
    /// Of every `stride` steps, yield only number `offset`.
    pub offset: u64,
    pub stride: u64,
}

/// Everything about a stream but its position.
pub struct Loader {
    dataset: Dataset,
    order: Order,
    schedule: Schedule,
    options: BatchOptions,
    /// The main column, the extra ones, and any stored ids.
    columns: Vec<Column>,
}

impl Loader {
    pub fn new(
        dataset: Dataset,
        order: Order,
        schedule: Schedule,
        options: BatchOptions,
    ) -> Result<Self> {
        let main = &dataset.options.column;
        let names = [main].into_iter().chain(&options.columns).chain(&options.stored_ids);
        let columns = dataset.require(&names.cloned().collect::<Vec<_>>())?;
        let holds_ids = |table: &crate::table::Table| {
            table
                .layout()
                .find(main)
                .is_ok_and(|at| table.layout().columns[at].kind == Kind::IntList)
        };
        let mut loader = Self { dataset: dataset.clone(), order, schedule, options, columns };
        if loader.columns[0].kind != Kind::IntList {
            if dataset.tables.iter().any(holds_ids) {
                let cause =
                    format!("column {main:?} holds token ids in some files and text in others");
                return Err(Error::Settings(cause));
            }
            loader.columns[0].kind = Kind::Text;
        }
        // An array's type must not depend on whether its batch happens to have a gap.
        for column in &mut loader.columns {
            if column.kind == Kind::Null
                || column.nullable && matches!(column.kind, Kind::Int | Kind::Bool)
            {
                column.kind = Kind::Float;
            }
        }
        Ok(loader)
    }

    /// The number of distinct rows in the stream.
    pub fn rows(&self) -> u64 {
        self.order.rows()
    }

    pub fn epoch_at(&self, position: u64) -> u64 {
        self.order.epoch_at(position)
    }

    /// The first position of an epoch.
    pub fn start_of(&self, epoch: u64) -> u64 {
        self.order.start_of(epoch)
    }

    /// The steps left at `position` in a loop that began with `epoch`, unless it has no end.
    pub fn steps(&self, epoch: u64, position: u64) -> Option<u64> {
        self.schedule.beginning_at(epoch).steps_left(&self.order, position)
    }

    /// Starts reading at `position` of the global order, in a loop that began with `epoch`.
    pub fn start(
        self: &Arc<Self>,
        epoch: u64,
        position: u64,
        prefetch: Prefetch,
    ) -> Result<Batches> {
        let schedule = self.schedule.beginning_at(epoch);
        let threads = prefetch.threads as u64;
        let ahead = prefetch.batches.unwrap_or_else(|| PREFETCH_BYTES / self.batch_bytes());
        let per_job = (HANDOVER_ROWS / self.schedule.batch_size).min(ahead / (2 * threads)).max(1);
        let depth = (ahead / (per_job * threads)).saturating_sub(1);
        let depth = if prefetch.batches.is_some() { depth.min(1 << 16) } else { depth.clamp(1, 8) };

        let jobs = Pipeline::start(prefetch.threads, depth as usize, || {
            let loader = Arc::clone(self);
            let mut worker = None;
            let mut steps = schedule.steps_from(position);
            let mut encoder = self.encoder();
            move |job| {
                let worker = worker
                    .get_or_insert_with(|| Worker::new(&loader, encoder.take(), prefetch.threads));
                let batches: Vec<_> = steps_from(job * per_job, prefetch)
                    .take(per_job as usize)
                    .map_while(|step| steps.get(&loader.order, step))
                    .map(|step| worker.load(&loader, step))
                    .collect();
                (!batches.is_empty()).then_some(Ok(batches))
            }
        })?;
        let rows = self.rows() / self.schedule.world_size;
        let warming = Warming::new(&self.dataset.tables, rows);
        Ok(Batches { jobs, ready: Vec::new().into_iter(), warming })
    }

    fn encoder(&self) -> Option<Encoder> {
        let tokenizer =
            self.options.tokenizer.as_ref().filter(|_| self.options.stored_ids.is_none());
        Some(tokenizer?.encoder(self.kept_bytes()))
    }

    fn kept_bytes(&self) -> u64 {
        self.dataset.tables.iter().map(|table| table.index.header.kept_bytes).sum()
    }

    fn batch_bytes(&self) -> u64 {
        let rows: u64 = self.dataset.tables.iter().map(|table| table.index.len()).sum();
        let row_bytes = self.kept_bytes() / rows.max(1) + 16;
        let width = self
            .options
            .padding
            .map_or(0, |padding| padding.length.map_or(row_bytes, |n| n as u64));
        self.schedule.batch_size.saturating_mul(row_bytes + 16 * width)
    }
}

fn steps_from(first: u64, prefetch: Prefetch) -> StepBy<RangeFrom<u64>> {
    (first * prefetch.stride + prefetch.offset..).step_by(prefetch.stride as usize)
}

struct Worker {
    reader: Reader,
    encoder: Option<Encoder>,
}

impl Worker {
    fn new(loader: &Loader, encoder: Option<Encoder>, threads: usize) -> Self {
        let reader = Reader::new(loader.dataset.tables.clone(), loader.columns.clone(), threads)
            .with_objects(&loader.dataset.options.objects);
        Self { reader, encoder }
    }

    fn load(&mut self, loader: &Loader, step: Step) -> Result<Batch> {
        let kept = step.positions.map(|position| loader.order.row(position));
        let (rows, row_ids) = loader.dataset.find(kept);
        let mut columns = self.reader.read(&rows)?;
        let main = columns.remove(0);
        let stored_ids = loader.options.stored_ids.as_ref().and_then(|_| columns.pop());

        let BatchOptions { tokenizer, prefix, .. } = &loader.options;
        let pad = |padding: Padding| match tokenizer.as_ref().zip(self.encoder.as_mut()) {
            Some((tokenizer, encoder)) => {
                let texts = main.as_string::<i64>().iter().map(Option::unwrap_or_default);
                let encoded = if prefix.is_empty() {
                    encoder.encode(texts, padding.length)
                } else {
                    let prefixed: Vec<_> = texts.map(|text| [prefix, text].concat()).collect();
                    encoder.encode(prefixed.iter().map(String::as_str), padding.length)
                };
                tokenizer.pad(encoded?, padding)
            }
            None => {
                let lists = stored_ids.as_ref().unwrap_or(&main).as_list::<i64>();
                let ids = lists.values().as_primitive::<Int64Type>().values();
                let rows =
                    lists.offsets().windows(2).map(|ends| &ids[ends[0] as usize..ends[1] as usize]);
                let specials = tokenizer.as_ref().map(|tokenizer| &tokenizer.specials);
                padding.apply(rows, specials.unwrap_or(&Default::default()))
            }
        };
        let tokens = loader.options.padding.map(pad).transpose().map_err(|(row, cause)| {
            let place = loader.dataset.locate(row_ids[row] as u64).unwrap_or_default();
            Error::Tokenizer(format!("{place}: {cause}"))
        })?;
        let text = (loader.columns[0].kind == Kind::Text).then_some(main);
        Ok(Batch {
            row_ids,
            text,
            tokens,
            columns,
            objects: self.reader.take_objects(),
            epoch: step.epoch,
            end: step.end,
        })
    }
}

/// A running stream. Dropping it stops its threads without waiting for them.
pub struct Batches {
    jobs: Pipeline<Vec<Result<Batch>>>,
    ready: std::vec::IntoIter<Result<Batch>>,
    warming: Warming,
}

impl Batches {
    /// The next batch, `None` at the end, or `Pending` after `patience`.
    pub fn poll(&mut self, patience: Duration) -> Poll<Option<Result<Batch>>> {
        if let Some(batch) = self.ready.next() {
            return Poll::Ready(Some(batch));
        }
        self.jobs.poll(patience).map(|job| match job? {
            Ok(batches) => {
                // Any sooner, and the first batch would queue behind it at the disk.
                self.warming.start();
                self.ready = batches.into_iter();
                self.ready.next()
            }
            Err(error) => Some(Err(error)),
        })
    }
}
