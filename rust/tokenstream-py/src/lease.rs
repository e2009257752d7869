use std::collections::HashSet;
use std::path::PathBuf;

use pyo3::prelude::*;

#[pyclass(frozen, module = "tokenstream._native")]
pub struct Lease(tokenstream::Lease);

#[pymethods]
impl Lease {
    #[new]
    fn new(py: Python, cache_dir: PathBuf) -> Self {
        Self(py.detach(|| tokenstream::Lease::new(&cache_dir)))
    }

    fn claim(&self, py: Python, versions: Vec<u64>) {
        py.detach(|| {
            versions.into_iter().for_each(|version| self.0.claim(version));
            self.0.flush();
        });
    }

    fn is_intact(&self) -> bool {
        self.0.is_intact()
    }

    fn claimed_by_anyone(&self, py: Python) -> Option<HashSet<u64>> {
        py.detach(|| self.0.claimed_by_anyone())
    }
}
