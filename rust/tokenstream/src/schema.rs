//! The columns of a file or a dataset, found by name in constant time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Deserialize;

use crate::cache::digest;
use crate::columns::{Cell, Column, DAMAGE, Kind, find_name, folded};
use crate::format::{Layout, Syntax};

/// Columns, and the positions of all spellings of each name.
#[derive(Debug, Default)]
pub(crate) struct Names {
    pub columns: Vec<Column>,
    positions: HashMap<String, Vec<usize>>,
}

impl Names {
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Self {
        let mut names = Self::default();
        columns.into_iter().for_each(|column| names.push(column));
        names
    }

    fn push(&mut self, column: Column) {
        self.positions.entry(folded(&column.name)).or_default().push(self.columns.len());
        self.columns.push(column);
    }

    fn alike(&self, name: &str) -> &[usize] {
        self.positions.get(&folded(name)).map_or(&[], Vec::as_slice)
    }

    pub fn has(&self, name: &str) -> bool {
        !self.alike(name).is_empty()
    }

    /// The position of the one column that `name` means.
    pub fn get(&self, name: &str) -> Option<usize> {
        let alike = self.alike(name);
        let names = alike.iter().map(|&at| self.columns[at].name.as_str());
        find_name(names, name).ok().map(|number| alike[number])
    }

    /// The same, or why there is none.
    pub fn find(&self, name: &str) -> Result<usize, String> {
        let all = self.columns.iter().map(|column| column.name.as_str());
        self.get(name).map_or_else(|| find_name(all, name), Ok)
    }

    /// Adds a file's columns, widening the kinds of those that are here already.
    fn join<'a>(&mut self, file: &Self, columns: impl Iterator<Item = &'a Column>) {
        for column in columns {
            // Names that differ only in case are one column, unless some file has both.
            let is_alone = file.alike(&column.name).len() == 1;
            let alike = self.alike(&column.name);
            let exact = alike.iter().find(|&&at| self.columns[at].name == column.name);
            match exact.or(alike.first().filter(|_| is_alone)).copied() {
                Some(at) => {
                    let known = &mut self.columns[at];
                    known.kind = Kind::join(known.kind, column.kind);
                    known.nullable |= column.nullable;
                }
                None => self.push(column.clone()),
            }
        }
    }
}

/// Columns whose values are in the names of folders, and so are the same for a whole file.
#[derive(Debug, Default, Deserialize)]
pub struct Partitions {
    names: Vec<String>,
    /// For each folder, a value for each name.
    values: Vec<Vec<Option<PartitionValue>>>,
    /// For each file, the number of its folder.
    folders: Vec<usize>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
enum PartitionValue {
    Int(i64),
    Text(String),
}

/// One file's value for each partition column.
pub(crate) type Partition = Arc<[Cell<'static>]>;

impl Partitions {
    /// Of each of `files` files.
    pub(crate) fn of_files(&self, files: usize) -> Vec<Partition> {
        let cell = |value: &Option<_>| match value {
            Some(PartitionValue::Int(number)) => Cell::Int(*number),
            Some(PartitionValue::Text(text)) => Cell::Text(text.clone().into()),
            None => Cell::Null,
        };
        let cells: Vec<Partition> =
            self.values.iter().map(|values| values.iter().map(cell).collect()).collect();
        let of_file = |file| self.folders.get(file).map(|&folder: &usize| cells[folder].clone());
        (0..files).map(|file| of_file(file).unwrap_or_default()).collect()
    }

    fn columns(&self) -> impl Iterator<Item = Column> {
        self.names.iter().enumerate().map(|(at, name)| {
            let values = || self.values.iter().map(move |values| &values[at]);
            let kind = match values().flatten().next() {
                Some(PartitionValue::Int(_)) => Kind::Int,
                _ => Kind::Text,
            };
            let nullable = values().any(Option::is_none);
            Column { name: name.clone(), kind, nullable, first_text: None }
        })
    }
}

/// Where a file's rows get a column from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    /// This position of its layout.
    Field(usize),
    /// This one of its partition values.
    Folder(usize),
    Absent,
}

/// What files with the same layout share.
pub(crate) struct Schema {
    pub layout: Layout,
    own: Names,
    partitions: Arc<Names>,
}

impl Schema {
    pub fn origin(&self, name: &str) -> Origin {
        match self.own.has(name) {
            true => self.own.get(name).map_or(Origin::Absent, Origin::Field),
            false => self.partitions.get(name).map_or(Origin::Absent, Origin::Folder),
        }
    }

    /// [`Layout::damage`], without a search of the layout for each sound column.
    pub fn damage(&self, name: &str) -> Option<(u64, String)> {
        self.own.columns[self.own.get(name)?].first_text.as_ref()?;
        self.layout.damage(name)
    }

    /// Why the column cannot be read, if it cannot.
    pub fn require(&self, name: &str) -> Result<(), String> {
        match self.origin(name) {
            Origin::Absent => self.own.find(name).map(drop),
            _ => Ok(()),
        }
    }
}

/// The columns of all `schemas`, each of a kind that holds its values in every one.
pub(crate) fn join(schemas: &[&Schema]) -> Names {
    let mut joined = Names::default();
    for Schema { layout, own, .. } in schemas {
        let is_delimited = matches!(layout.syntax, Syntax::Delimited(_));
        joined.join(own, own.columns.iter().filter(|c| !(is_delimited && c.name.is_empty())));
    }
    for Schema { own, partitions, .. } in schemas {
        joined.join(partitions, partitions.columns.iter().filter(|c| !own.has(&c.name)));
    }
    for column in joined.columns.iter_mut().filter(|column| column.kind == Kind::Marks) {
        column.kind = Kind::Text;
    }
    joined
}

/// Hands out one [`Schema`] for each distinct layout, since most files of a dataset have the same.
pub(crate) struct Schemas {
    pub partitions: Arc<Names>,
    known: Mutex<HashMap<u64, Arc<Schema>>>,
}

impl Schemas {
    pub fn new(partitions: &Partitions) -> Self {
        Self { partitions: Arc::new(Names::new(partitions.columns())), known: Mutex::default() }
    }

    pub fn share(&self, mut layout: Layout) -> Arc<Schema> {
        // Each file has examples of its own. A message that needs one reads it from the index.
        for column in &mut layout.columns {
            column.first_text.take_if(|(_, text)| text != DAMAGE);
        }
        let key = digest(&layout);
        let new = || {
            let own = Names::new(layout.columns.iter().cloned());
            Arc::new(Schema { layout, own, partitions: self.partitions.clone() })
        };
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        known.entry(key).or_insert_with(new).clone()
    }
}
