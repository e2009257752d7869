use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tokenstream::{Padding, Ragged};

use crate::arrays::{self, Tokens};
use crate::errors::{raise, settings};

type IdsAndOffsets<'py> = (Bound<'py, PyArray1<u32>>, Bound<'py, PyArray1<usize>>);

#[pyclass(frozen, module = "tokenstream._native")]
pub struct Tokenizer(pub Arc<tokenstream::Tokenizer>);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python, json: &[u8]) -> PyResult<Self> {
        Ok(Self(Arc::new(py.detach(|| tokenstream::Tokenizer::from_json(json)).map_err(raise)?)))
    }

    fn pad_id(&self) -> Option<u32> {
        self.0.pad_id()
    }

    fn token_id(&self, token: &str) -> Option<u32> {
        self.0.token_id(token)
    }

    fn special_count(&self) -> usize {
        self.0.special_count()
    }

    /// All ids, and the offset at which each text's begin.
    fn encode<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<PyBackedStr>,
        limit: Option<usize>,
    ) -> PyResult<IdsAndOffsets<'py>> {
        let Ragged { ids, offsets } = self.ragged(py, &texts, limit)?;
        Ok((ids.into_pyarray(py), offsets.into_pyarray(py)))
    }

    fn encode_padded<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<PyBackedStr>,
        padding: &str,
    ) -> PyResult<Tokens<'py>> {
        let padding: Padding = settings(padding)?;
        let encoded = self.ragged(py, &texts, padding.length)?;
        Ok(arrays::tokens(py, py.detach(|| self.0.pad(&encoded, padding))))
    }
}

impl Tokenizer {
    fn ragged(&self, py: Python, texts: &[PyBackedStr], limit: Option<usize>) -> PyResult<Ragged> {
        let texts: Vec<&str> = texts.iter().map(|text| &**text).collect();
        py.detach(|| self.0.encode(&texts, limit)).map_err(raise)
    }
}
