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
    fn new(py: Python, json: &[u8], split_special_tokens: bool) -> PyResult<Self> {
        let load = || tokenstream::Tokenizer::from_json(json, split_special_tokens);
        Ok(Self(Arc::new(py.detach(load).map_err(raise)?)))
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
        let Ragged { ids, offsets } =
            py.detach(|| self.0.encode(&borrowed(&texts), limit)).map_err(raise)?;
        Ok((ids.into_pyarray(py), offsets.into_pyarray(py)))
    }

    fn encode_padded<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<PyBackedStr>,
        padding: &str,
    ) -> PyResult<Tokens<'py>> {
        let padding: Padding = settings(padding)?;
        let padded = py.detach(|| self.0.encode_padded(&borrowed(&texts), padding));
        Ok(arrays::tokens(py, padded.map_err(raise)?))
    }
}

fn borrowed(texts: &[PyBackedStr]) -> Vec<&str> {
    texts.iter().map(|text| &**text).collect()
}
