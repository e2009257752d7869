use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchIterator};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tokenstream::{FileSummary, Filter, Format, RecordBatches, Result, Skipped, Workspace};

use crate::errors::{call_back, raise, settings};

/// The fields of `tokenstream._data.FileSummary`, after its path.
type FileFacts = (u64, u64, u64, (u64, u64, u64), u64, u64, bool);

#[pyfunction]
pub fn is_data_file(path: PathBuf) -> bool {
    Format::from_name(&path).is_some()
}

/// Passes progress on to Python, which is also when Ctrl-C is seen.
pub fn reporter(progress: &Py<PyAny>) -> impl FnMut(u64, u64) -> Result<()> {
    |done, total| {
        call_back(|py| {
            py.check_signals()?;
            if total > 0 {
                progress.call1(py, (done, total))?;
            }
            Ok(())
        })
    }
}

struct PythonFilter {
    key: String,
    filter: Py<PyAny>,
}

impl Filter for PythonFilter {
    fn key(&self) -> &str {
        &self.key
    }

    fn columns(&self) -> Result<Vec<String>> {
        call_back(|py| self.filter.bind(py).call_method0("columns")?.extract())
    }

    fn keep(&self, batch: RecordBatch) -> Result<Vec<bool>> {
        call_back(|py| {
            let verdicts = self.filter.bind(py).call_method1("keep", (ArrowBatch(batch),))?;
            Ok(verdicts.extract::<PyReadonlyArray1<bool>>()?.as_array().to_vec())
        })
    }
}

#[pyclass(frozen, module = "tokenstream._native")]
pub struct Dataset(pub tokenstream::Dataset);

#[pymethods]
impl Dataset {
    #[new]
    fn new(
        py: Python,
        paths: Vec<PathBuf>,
        json: &str,
        cache_dir: PathBuf,
        threads: usize,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let (options, partitions) = settings(json)?;
        let workspace = Workspace { cache_dir, threads };
        let open = || {
            let progress = &mut reporter(&progress);
            tokenstream::Dataset::open(&paths, &partitions, options, workspace, progress)
        };
        py.detach(open).map(Self).map_err(raise)
    }

    fn select(
        &self,
        py: Python,
        key: String,
        filter: Py<PyAny>,
        progress: Py<PyAny>,
    ) -> PyResult<Self> {
        let filter = PythonFilter { key, filter };
        py.detach(|| self.0.select(&filter, &mut reporter(&progress))).map(Self).map_err(raise)
    }

    /// Each column's name and kind, as JSON.
    fn kinds(&self) -> String {
        let kinds: Vec<_> =
            self.0.columns().iter().map(|column| (&column.name, column.kind)).collect();
        serde_json::json!(kinds).to_string()
    }

    fn files(&self) -> Vec<FileFacts> {
        let facts = |file: FileSummary| {
            let Skipped { empty, bad, filtered } = file.skipped;
            let skipped = (empty, bad, filtered);
            let FileSummary { rows, kept, kept_bytes, fingerprint, header, is_parquet, .. } = file;
            (rows, kept, kept_bytes, skipped, fingerprint, header, is_parquet)
        };
        self.0.files().map(facts).collect()
    }

    /// The spelling that the files give to the column `name`.
    fn resolve(&self, name: &str) -> PyResult<String> {
        Ok(self.0.column(name).map_err(raise)?.name.clone())
    }

    fn batches(&self, columns: Vec<String>) -> PyResult<ArrowBatches> {
        Ok(ArrowBatches(Mutex::new(self.0.batches(&columns).map_err(raise)?)))
    }

    fn check(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.check(&mut |_, _| call_back(|py| py.check_signals()))).map_err(raise)
    }

    fn locate(&self, py: Python, row_id: u64) -> Option<String> {
        py.detach(|| self.0.locate(row_id))
    }

    fn first_text(&self, py: Python, column: &str) -> Option<String> {
        py.detach(|| self.0.first_text(column))
    }
}

#[pyclass(frozen, module = "tokenstream._native")]
pub struct ArrowBatches(Mutex<RecordBatches>);

#[pymethods]
impl ArrowBatches {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__(&self, py: Python) -> PyResult<Option<ArrowBatch>> {
        let batch = py.detach(|| self.0.lock().unwrap_or_else(PoisonError::into_inner).next());
        Ok(batch.transpose().map_err(raise)?.map(ArrowBatch))
    }
}

/// Rows that polars and pyarrow take without a copy.
#[pyclass(frozen, module = "tokenstream._native")]
pub struct ArrowBatch(RecordBatch);

#[pymethods]
impl ArrowBatch {
    fn __len__(&self) -> usize {
        self.0.num_rows()
    }

    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The protocol lets a producer answer with its own schema.
        drop(requested_schema);
        let batches = RecordBatchIterator::new([Ok(self.0.clone())], self.0.schema());
        PyCapsule::new_with_value(
            py,
            FFI_ArrowArrayStream::new(Box::new(batches)),
            c"arrow_array_stream",
        )
    }
}
