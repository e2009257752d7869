use pyo3::prelude::*;

use crate::errors::{raise, settings};

#[pyclass(frozen, module = "tokenstream._native")]
pub struct Order(tokenstream::Order);

#[pymethods]
impl Order {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        tokenstream::Order::new(&settings(json)?).map(Self).map_err(raise)
    }

    fn epoch_at(&self, position: u64) -> u64 {
        self.0.epoch_at(position)
    }

    fn start_of(&self, epoch: u64) -> u64 {
        self.0.start_of(epoch)
    }
}
