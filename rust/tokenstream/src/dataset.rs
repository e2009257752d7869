//! Several indexed files, seen as one run of rows.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use crate::cache::digest;
use crate::columns::Column;
use crate::error::{Error, Result};
use crate::format::ReadOptions;
use crate::hints::ColdProbe;
use crate::index::Skipped;
use crate::lease::Lease;
use crate::reader::Located;
use crate::schema::{self, Names, Partitions, Schemas};
use crate::select::{self, Filter, RecordBatches};
use crate::table::{Opener, Table};
use crate::tasks::{Progress, Workspace, run_all, run_each};

#[derive(Clone, Debug)]
pub struct FileSummary {
    pub rows: u64,
    pub kept: u64,
    pub kept_bytes: u64,
    pub skipped: Skipped,
    /// Follows the content of the kept rows, and not the file's name or place.
    pub fingerprint: u64,
    /// Follows the header of a CSV or TSV file, which says what the rows mean; 0 for other files.
    pub header: u64,
    pub is_parquet: bool,
}

#[derive(Clone)]
pub struct Dataset {
    pub(crate) tables: Arc<[Table]>,
    pub(crate) options: ReadOptions,
    pub(crate) workspace: Workspace,
    names: Arc<Names>,
    /// Before each table, and after the last: all rows so far, and kept rows so far.
    starts: Arc<[(u64, u64)]>,
}

impl Dataset {
    /// Opens `paths`, first indexing those that need it.
    pub fn open(
        paths: &[PathBuf],
        partitions: &Partitions,
        options: ReadOptions,
        workspace: Workspace,
        progress: Progress,
    ) -> Result<Self> {
        let (lease, sizes) = Lease::take(paths, &workspace, progress)?;
        let lease = Arc::new(lease);
        let opener = Opener::new(&options, &workspace, lease.clone(), Schemas::new(partitions));
        let partitions = partitions.of_files(paths.len());
        let tables = run_all(&sizes, workspace.threads, progress, |number, watch| {
            opener.open(&paths[number], &partitions[number], watch)
        })?;
        lease.flush();

        let mut schemas: Vec<_> = of_each_schema(&tables).map(|table| &*table.schema).collect();
        // A file without rows says nothing of kinds, unless no file has any.
        if schemas.is_empty() {
            schemas.extend(tables.first().map(|table| &*table.schema));
        }
        let (names, starts) = (Arc::new(schema::join(&schemas)), starts_of(&tables));
        let dataset = Self { tables: tables.into(), options, workspace, names, starts };
        dataset.require(&dataset.options.columns)?;
        for table in of_each_schema(&dataset.tables) {
            dataset.options.objects.iter().try_for_each(|name| table.refuse_damage(name))?;
        }
        Ok(dataset)
    }

    /// The rows that pass `filter`.
    pub fn select(&self, filter: &dyn Filter, progress: Progress) -> Result<Self> {
        // Other files may have widened the kinds that the filter sees.
        let mut kinds: Vec<_> =
            self.columns().iter().map(|column| (&column.name, column.kind)).collect();
        kinds.sort_by_key(|(name, _)| *name);
        let key = digest(&(filter.key(), kinds));
        let groups = select::groups(&self.tables);
        let size = |group: &&[Table]| group.iter().map(|table| table.stamp.size).sum();
        let sizes: Vec<_> = groups.iter().map(size).collect();
        let threads = self.workspace.threads;
        let selected = run_all(&sizes, threads, progress, |number, watch| {
            let columns = || self.require_of(groups[number], &filter.columns()?);
            select::apply(groups[number], filter, key, columns, threads, watch)
        })?;
        let tables: Arc<[_]> = selected.into_iter().flatten().collect();
        Ok(Self { starts: starts_of(&tables), tables, ..self.clone() })
    }

    /// The columns of all files, each of a kind that holds its values in every file.
    pub fn columns(&self) -> &[Column] {
        &self.names.columns
    }

    /// The column that `name` means.
    pub fn column(&self, name: &str) -> Result<&Column> {
        Ok(&self.columns()[self.names.find(name).map_err(Error::Settings)?])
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
        self.require_of(&self.tables, names)
    }

    fn require_of(&self, tables: &[Table], names: &[String]) -> Result<Vec<Column>> {
        for table in of_each_schema(tables) {
            names.iter().try_for_each(|name| table.require(name))?;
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
                header: table.layout().header_digest(),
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
    pub fn check(&self, progress: Progress) -> Result<()> {
        // Every damaged index goes before the first is reported, so that one rebuild mends all.
        let check = |table: &Table| Ok(table.check());
        run_each(&self.tables, self.workspace.threads, progress, check)?.into_iter().collect()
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
            let (place, value) = table.first_text(name)?;
            Some(format!("{}{place} has {value}", table.path.display()))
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

fn starts_of(tables: &[Table]) -> Arc<[(u64, u64)]> {
    let ends = tables.iter().scan((0, 0), |(rows, kept), table| {
        (*rows, *kept) = (*rows + table.index.header.rows, *kept + table.index.len());
        Some((*rows, *kept))
    });
    [(0, 0)].into_iter().chain(ends).collect()
}

/// Of the tables that have rows, the first with each schema.
fn of_each_schema(tables: &[Table]) -> impl Iterator<Item = &Table> {
    let mut seen = HashSet::new();
    tables
        .iter()
        .filter(move |table| table.unfiltered.len() > 0 && seen.insert(Arc::as_ptr(&table.schema)))
}
