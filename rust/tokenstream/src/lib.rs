//! Shuffled, tokenised, exactly resumable batches from raw data files.
//!
//! Each file is scanned once into an index of where its rows lie, kept in a cache folder. A
//! [`Dataset`] joins those indexes; an [`Order`] maps every position of the stream to one of its
//! rows; a [`Schedule`] tells a rank which positions each step holds; and a [`Loader`] fetches
//! exactly those rows on its own threads. Nothing but the position is state.

mod archive;
mod audience;
mod cache;
mod columns;
mod dataset;
mod error;
mod format;
mod hints;
mod index;
mod lease;
mod loader;
mod objects;
mod order;
mod pipeline;
mod reader;
mod scan;
mod schedule;
mod schema;
mod select;
mod stored;
mod table;
mod tasks;
#[cfg(test)]
mod testing;
mod tokenize;
mod warming;

pub use archive::{Archive, ArchiveOptions, Codes, Labelled, ShardSummary};
pub use columns::{Column, Kind};
pub use dataset::{Dataset, FileSummary};
pub use error::{Cause, Error, Place, Result};
pub use format::{Format, ReadOptions};
pub use index::Skipped;
pub use lease::Lease;
pub use loader::{Batch, BatchOptions, Batches, Loader, Prefetch};
pub use objects::Object;
pub use order::{Order, OrderOptions, Source, Split};
pub use schedule::Schedule;
pub use schema::Partitions;
pub use select::{Filter, RecordBatches};
pub use tasks::{Progress, Workspace};
pub use tokenize::{Padding, Ragged, Side, Tokenizer, Tokens};
