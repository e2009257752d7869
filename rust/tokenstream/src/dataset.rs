//! Several indexed files, seen as one run of rows.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use crate::cache::{Stamp, digest};
use crate::columns::{Column, Kind, find_name, same_name};
use crate::error::{Error, Place, Result};
use crate::format::{ReadOptions, Syntax};
use crate::hints::ColdProbe;
use crate::index::Skipped;
use crate::reader::Located;
use crate::select::{Filter, RecordBatches};
use crate::table::Table;
use crate::tasks::{Progress, Workspace, run_all};

#[derive(Clone, Debug, Serialize)]
pub struct FileSummary {
    pub rows: u64,
    pub kept: u64,
    pub kept_bytes: u64,
    pub skipped: Skipped,
    /// Follows the content of the kept rows, and not the file's name or place.
    pub fingerprint: u64,
    pub is_parquet: bool,
}

#[derive(Clone)]
pub struct Dataset {
    pub(crate) tables: Arc<[Table]>,
    pub(crate) options: ReadOptions,
    pub(crate) workspace: Workspace,
    columns: Vec<Column>,
    /// Before each table, and after the last: all rows so far, and kept rows so far.
    starts: Vec<(u64, u64)>,
}

impl Dataset {
    /// Opens `paths`, first indexing those that need it.
    pub fn open(
        paths: &[PathBuf],
        options: ReadOptions,
        workspace: Workspace,
        progress: Progress,
    ) -> Result<Self> {
        let sizes =
            paths.iter().map(|path| Ok(Stamp::of(path)?.size)).collect::<Result<Vec<_>>>()?;
        let tables = run_all(&sizes, workspace.threads, progress, |number, watch| {
            Table::open(&paths[number], &options, &workspace, watch)
        })?;
        let dataset = Self::new(tables, options, workspace);
        dataset.require(&dataset.options.columns)?;
        Ok(dataset)
    }

    fn new(tables: Vec<Table>, options: ReadOptions, workspace: Workspace) -> Self {
        let mut starts = vec![(0, 0)];
        for table in &tables {
            let (rows, kept) = starts[starts.len() - 1];
            starts.push((rows + table.index.header.rows, kept + table.index.len()));
        }
        Self { columns: join_columns(&tables), tables: tables.into(), options, workspace, starts }
    }

    /// The rows that pass `filter`.
    pub fn select(&self, filter: &dyn Filter, progress: Progress) -> Result<Self> {
        let mut kinds: Vec<_> =
            self.columns.iter().map(|column| (&column.name, column.kind)).collect();
        kinds.sort_by_key(|(name, _)| *name);
        let key = digest(&(filter.key(), kinds));
        let sizes: Vec<_> = self.tables.iter().map(|table| table.stamp.size).collect();
        let tables = run_all(&sizes, self.workspace.threads, progress, |number, watch| {
            let table = &self.tables[number];
            let columns = || {
                let names = filter.columns()?;
                names.iter().try_for_each(|name| check_column(table, name))?;
                self.find_all(&names)
            };
            table.select(filter, key, columns, self.workspace.threads, watch)
        })?;
        Ok(Self::new(tables, self.options.clone(), self.workspace.clone()))
    }

    /// The columns of all files, each of a kind that holds its values in every file.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The column that `name` means.
    pub fn column(&self, name: &str) -> Result<&Column> {
        let names = self.columns.iter().map(|column| column.name.as_str());
        Ok(&self.columns[find_name(names, name).map_err(Error::Settings)?])
    }

    /// The columns that `names` mean, under those names.
    fn find_all(&self, names: &[String]) -> Result<Vec<Column>> {
        names
            .iter()
            .map(|name| Ok(Column { name: name.clone(), ..self.column(name)?.clone() }))
            .collect()
    }

    /// The same, for columns that every file must have.
    pub(crate) fn require(&self, names: &[String]) -> Result<Vec<Column>> {
        for table in self.tables.iter() {
            names.iter().try_for_each(|name| check_column(table, name))?;
        }
        self.find_all(names)
    }

    pub fn files(&self) -> impl Iterator<Item = FileSummary> {
        self.tables.iter().map(|table| {
            let header = &table.index.header;
            FileSummary {
                rows: header.rows,
                kept: table.index.len(),
                kept_bytes: header.kept_bytes,
                skipped: header.skipped,
                fingerprint: header.fingerprint,
                is_parquet: table.is_parquet(),
            }
        })
    }

    /// All kept rows in source order, a file's worth of batches after another's.
    pub fn batches(&self, names: &[String]) -> Result<RecordBatches> {
        let (columns, tables, threads) =
            (self.find_all(names)?, self.tables.clone(), self.workspace.threads);
        Ok(Box::new((0..tables.len()).flat_map(move |number| {
            let batches = tables[number].batches(&columns, threads);
            batches.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
        })))
    }

    /// Reads every index through, removing one that is damaged.
    pub fn check(&self) -> Result<()> {
        let damaged = |table: &&Table| !(table.unfiltered.is_intact() && table.index.is_intact());
        let errors: Vec<_> = self.tables.iter().filter(damaged).map(Table::mismatch).collect();
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// The file and line, or row, that `row_id` names.
    pub fn locate(&self, row_id: u64) -> Option<String> {
        let number = self.starts.partition_point(|&(rows, _)| rows <= row_id) - 1;
        let table = self.tables.get(number)?;
        Some(format!("{}{}", table.path.display(), table.locate(row_id - self.starts[number].0)))
    }

    /// The first value that keeps a column from being numeric, and where it is.
    pub fn first_text(&self, name: &str) -> Option<String> {
        self.tables.iter().find_map(|table| {
            let column = &table.layout().columns[table.layout().find(name).ok()?];
            let (offset, value) = column.first_text.as_ref()?;
            Some(format!("{}{} has {value}", table.path.display(), table.line_at(*offset)?))
        })
    }

    /// Where the kept rows with these numbers lie, and their row ids.
    pub(crate) fn find(&self, kept: impl Iterator<Item = u64>) -> (Vec<Located>, Vec<i64>) {
        let place = |kept| {
            let number = self.starts.partition_point(|&(_, before)| before <= kept) - 1;
            (number, kept - self.starts[number].1)
        };
        // The look-ups miss the processor's cache; in a loop of their own, their waits overlap.
        let places: Vec<_> = kept.map(place).collect();
        let mut probe = ColdProbe::new();
        let look_up = |(done, &(number, position)): (usize, &(usize, u64))| {
            let (span, is_cold) = probe.run(|| self.tables[number].index.get(position));
            if is_cold {
                places[done..]
                    .iter()
                    .for_each(|&(number, at)| self.tables[number].index.request(at));
            }
            ((number, span), (self.starts[number].0 + u64::from(span.row)) as i64)
        };
        places.iter().enumerate().map(look_up).unzip()
    }
}

fn check_column(table: &Table, name: &str) -> Result<()> {
    match table.layout().find(name) {
        Err(cause) if table.unfiltered.len() > 0 => {
            Err(Error::data(&table.path, Place::File, cause))
        }
        _ => Ok(()),
    }
}

fn join_columns(tables: &[Table]) -> Vec<Column> {
    let mut joined: Vec<Column> = Vec::new();
    // A file without rows says nothing of kinds, unless no file has any.
    let has_rows = |table: &&Table| table.unfiltered.len() > 0;
    let informative = tables.iter().filter(has_rows);
    let fallback = tables.first().filter(|_| informative.clone().next().is_none());
    for table in informative.chain(fallback) {
        let columns = &table.layout().columns;
        let is_unnamed = |column: &&Column| {
            column.name.is_empty() && matches!(table.layout().syntax, Syntax::Delimited(_))
        };
        for column in columns.iter().filter(|column| !is_unnamed(column)) {
            // Names that differ only in case are one column, unless some file has both.
            let is_alone =
                columns.iter().filter(|other| same_name(&other.name, &column.name)).count() == 1;
            let exact = joined.iter().position(|known| known.name == column.name);
            let alike =
                || joined.iter().position(|known| is_alone && same_name(&known.name, &column.name));
            match exact.or_else(alike) {
                Some(at) => {
                    joined[at].kind = Kind::join(joined[at].kind, column.kind);
                    joined[at].nullable |= column.nullable;
                }
                None => joined.push(column.clone()),
            }
        }
    }
    for column in joined.iter_mut().filter(|column| column.kind == Kind::Marks) {
        column.kind = Kind::Text;
    }
    joined
}
