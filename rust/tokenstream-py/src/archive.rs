use std::path::PathBuf;

use numpy::ndarray::Array2;
use numpy::{IntoPyArray, PyArray1, PyArray2};
use pyo3::prelude::*;
use tokenstream::{ArchiveOptions, Schedule, Workspace};

use crate::dataset::reporter;
use crate::errors::{raise, settings};

type Integers<'py> = Bound<'py, PyArray1<i64>>;
/// Row ids, ids, labels as JSON, lengths, the first position, and the position after the batch.
type Batch<'py> = (Integers<'py>, Vec<String>, Vec<String>, Integers<'py>, u64, u64);

#[pyclass(frozen, module = "tokenstream._native")]
pub struct Archive {
    archive: tokenstream::Archive,
    schedule: Schedule,
}

#[pymethods]
impl Archive {
    #[new]
    fn new(
        py: Python,
        json: &str,
        cache_dir: PathBuf,
        threads: usize,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let (options, schedule): (ArchiveOptions, Schedule) = settings(json)?;
        let workspace = Workspace { cache_dir, threads };
        let open = || tokenstream::Archive::open(&options, &workspace, &mut reporter(&progress));
        Ok(Self { archive: py.detach(open).map_err(raise)?, schedule })
    }

    fn rows(&self) -> u64 {
        self.archive.rows()
    }

    /// Each shard's tar, manifest, unused labels and fingerprint.
    fn shards(&self) -> Vec<(PathBuf, usize, u64, u64)> {
        self.archive.shards().map(|s| (s.tar, s.manifest, s.unused_labels, s.fingerprint)).collect()
    }

    fn batch<'py>(&self, py: Python<'py>, position: u64) -> PyResult<Option<Batch<'py>>> {
        let batch = py.detach(|| self.archive.batch(&self.schedule, position)).map_err(raise)?;
        Ok(batch.map(|batch| {
            let (row_ids, lengths) =
                (batch.row_ids.into_pyarray(py), batch.lengths.into_pyarray(py));
            (row_ids, batch.ids, batch.labels, lengths, batch.positions.start, batch.end)
        }))
    }

    fn codes<'py>(&self, py: Python<'py>, row_id: u64) -> PyResult<Bound<'py, PyArray2<i64>>> {
        let codes = py.detach(|| self.archive.codes(row_id)).map_err(raise)?;
        let shape = (codes.rows as usize, codes.columns as usize);
        Ok(Array2::from_shape_vec(shape, codes.values).expect("a rectangle").into_pyarray(py))
    }

    fn locate(&self, row_id: u64) -> PyResult<String> {
        self.archive.locate(row_id).map_err(raise)
    }
}
