//! Fetches indexed rows, checks them, and gathers their cells into columns.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use arrow_array::ArrayRef;

use crate::columns::{Builder, Cell, Column};
use crate::error::{Error, IoContext, Result};
use crate::format::cells::rounded_by_float;
use crate::format::{Parser, read_at};
use crate::hints::{ColdProbe, will_read};
use crate::index::Span;
use crate::objects::Object;
use crate::schema::Origin;
use crate::table::Table;

/// Rows this close together, as in source order, are fetched with one read of at most `RUN_BYTES`.
const GAP_BYTES: u64 = 64;
const RUN_BYTES: u64 = 1 << 18;

/// A kept row, by the number of its table and its place there.
pub(crate) type Located = (usize, Span);

struct OpenTable {
    /// `None` once the process has too many files open to keep another.
    file: Option<File>,
    decoder: u32,
}

/// Shared by the tables of one schema.
struct Decoder {
    parser: Parser,
    /// Of each wanted column, and then of each object column.
    origins: Vec<Origin>,
}

/// Belongs to one thread, and shares no lock, so a fork at any moment leaves nothing held.
pub(crate) struct Reader {
    tables: Arc<[Table]>,
    columns: Vec<Column>,
    /// Each object column's name, and its values in the rows last read.
    objects: Vec<(String, Vec<Object>)>,
    open: Vec<Option<OpenTable>>,
    decoders: Vec<Decoder>,
    /// The number of each decoder, by the address of its schema.
    decoder_numbers: HashMap<usize, u32>,
    spare_files: u64,
    buffer: Vec<u8>,
}

impl Reader {
    /// One of `threads` readers, which together keep a quarter of the allowed files open.
    pub fn new(tables: Arc<[Table]>, columns: Vec<Column>, threads: usize) -> Self {
        let mut limit = libc::rlimit { rlim_cur: 256, rlim_max: 0 };
        // SAFETY: `limit` is a valid place for the result.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
        let open = tables.iter().map(|_| None).collect();
        Self {
            tables,
            columns,
            objects: Vec::new(),
            open,
            decoders: Vec::new(),
            decoder_numbers: HashMap::new(),
            spare_files: limit.rlim_cur / 4 / threads as u64,
            buffer: Vec::new(),
        }
    }

    pub fn with_objects(self, names: &[String]) -> Self {
        Self { objects: names.iter().map(|name| (name.clone(), Vec::new())).collect(), ..self }
    }

    pub fn take_objects(&mut self) -> Vec<Vec<Object>> {
        self.objects.iter_mut().map(|(_, values)| std::mem::take(values)).collect()
    }

    pub fn read(&mut self, rows: &[Located]) -> Result<Vec<ArrayRef>> {
        self.objects.iter_mut().for_each(|(_, values)| values.clear());
        let mut bytes = 0;
        for &(table, span) in rows {
            if span.len > self.tables[table].index.header.longest_row {
                return Err(self.tables[table].mismatch());
            }
            bytes += span.len as usize;
        }
        // Most of a row is usually its first wanted column, unless there are objects.
        bytes *= usize::from(self.objects.is_empty());
        let builder =
            |column: &Column| Builder::new(column.kind, rows.len(), std::mem::take(&mut bytes));
        let mut builders: Vec<_> = self.columns.iter().map(builder).collect();

        let (mut rest, mut probe) = (rows, ColdProbe::new());
        while !rest.is_empty() {
            let (run, later) = rest.split_at(run_length(rest));
            let (outcome, is_cold) = probe.run(|| self.read_run(run, &mut builders));
            outcome?;
            // The system reads ahead of a longer run by itself.
            if is_cold && run.len() == 1 {
                self.request(later)?;
            }
            rest = later;
        }
        Ok(builders.into_iter().map(Builder::finish).collect())
    }

    fn open(&mut self, number: usize) -> Result<()> {
        if self.open[number].is_none() {
            let table = &self.tables[number];
            let file = (self.spare_files > 0).then(|| table.open_rows()).transpose()?;
            self.spare_files = self.spare_files.saturating_sub(1);
            let new_decoder = || {
                let objects = self.objects.iter().map(|(name, _)| name);
                let names = self.columns.iter().map(|column| &column.name).chain(objects);
                let origins = names.map(|name| table.schema.origin(name)).collect();
                self.decoders.push(Decoder { parser: table.layout().parser(), origins });
                self.decoders.len() as u32 - 1
            };
            let known = self.decoder_numbers.entry(Arc::as_ptr(&table.schema).addr());
            self.open[number] =
                Some(OpenTable { file, decoder: *known.or_insert_with(new_decoder) });
        }
        Ok(())
    }

    fn read_run(&mut self, run: &[Located], builders: &mut [Builder]) -> Result<()> {
        let (number, first) = run[0];
        self.open(number)?;
        let (table, open) =
            (&self.tables[number], self.open[number].as_ref().expect("just opened"));
        let Decoder { parser, origins } = &mut self.decoders[open.decoder as usize];
        let len = (run[run.len() - 1].1.end() - first.offset) as usize;
        match &open.file {
            Some(file) => read_at(file, first.offset, len, &mut self.buffer),
            None => read_at(&table.open_rows()?, first.offset, len, &mut self.buffer),
        }
        .reading(&table.path)?;

        let partition = &table.partition;
        for (_, span) in run {
            let start = (span.offset - first.offset) as usize;
            let record = self.buffer.get(start..start + span.len as usize);
            let cells = record.filter(|record| span.matches(record)).and_then(|r| parser.decode(r));
            let cells = cells.ok_or_else(|| table.mismatch())?;
            let mut wanted = origins.iter().map(|&origin| match origin {
                Origin::Field(at) => cells.get(at).and_then(Option::as_ref).unwrap_or(&Cell::Null),
                Origin::Folder(at) => &partition[at],
                Origin::Absent => &Cell::Null,
            });
            for ((builder, column), cell) in builders.iter_mut().zip(&self.columns).zip(&mut wanted)
            {
                if let Builder::Float(_) = builder
                    && let Some(integer) = rounded_by_float(cell)
                {
                    return Err(would_round(table, span.row, column, integer));
                }
                builder.push(cell);
            }
            for ((_, values), cell) in self.objects.iter_mut().zip(wanted) {
                values.push(Object::new(cell, &parser.syntax));
            }
        }
        Ok(())
    }

    /// Asks the system for all of `rows` at once, so that their waits on the disk overlap.
    fn request(&mut self, rows: &[Located]) -> Result<()> {
        for &(number, span) in rows {
            self.open(number)?;
            if let Some(OpenTable { file: Some(file), .. }) = &self.open[number] {
                will_read(file, span.offset, span.len);
            }
        }
        Ok(())
    }
}

#[cold]
fn would_round(table: &Table, row: u32, column: &Column, integer: i64) -> Error {
    let cause = format!(
        "column {:?} has gaps or fractions, so it is read as floats, which would round {integer}; \
         objects= keeps it exact",
        column.name
    );
    Error::data(&table.path, table.locate(row.into()), cause)
}

/// How many of the first rows follow one another in one file.
fn run_length(rows: &[Located]) -> usize {
    let (table, first) = rows[0];
    let follows = |pair: &&[Located]| {
        let ((_, before), (next_table, next)) = (pair[0], pair[1]);
        next_table == table
            && (before.end()..before.end() + GAP_BYTES).contains(&next.offset)
            && next.end() - first.offset <= RUN_BYTES
    };
    1 + rows.windows(2).take_while(follows).count()
}
