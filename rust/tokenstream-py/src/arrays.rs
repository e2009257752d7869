//! The engine's arrays as Python objects.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, LargeStringArray};
use numpy::ndarray::Array2;
use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString};
use tokenstream::Object;

/// A batch's texts, which become Python strings only when asked for.
#[pyclass(frozen, module = "tokenstream._native")]
pub struct Texts(pub LargeStringArray);

#[pymethods]
impl Texts {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn to_list<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, self.0.iter().map(Option::unwrap_or_default))
    }
}

pub type Tokens<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

/// The ids, and their mask or offsets, without a copy.
pub fn tokens(py: Python<'_>, tokens: tokenstream::Tokens) -> Tokens<'_> {
    match tokens {
        tokenstream::Tokens::Padded { ids, mask, rows, width } => {
            let matrix =
                |values| Array2::from_shape_vec((rows, width), values).expect("a rectangle");
            [ids, mask].map(|values| matrix(values).into_pyarray(py).into_any()).into()
        }
        tokenstream::Tokens::Joined { ids, offsets } => {
            [ids, offsets].map(|values| values.into_pyarray(py).into_any()).into()
        }
    }
}

/// An array of `bytes`, of strings that hold JSON, and of pairs of marked JSON and its `bytes`.
pub fn objects(py: Python<'_>, values: Vec<Object>) -> Bound<'_, PyAny> {
    let convert = |value| match value {
        Object::Bytes(bytes) => PyBytes::new(py, &bytes).into_any().unbind(),
        Object::Json(json) => PyString::new(py, &json).into_any().unbind(),
        Object::Marked(json, bytes) => {
            let pair = (json, PyBytes::new(py, &bytes)).into_pyobject(py);
            pair.expect("a string and bytes").into_any().unbind()
        }
    };
    values.into_iter().map(convert).collect::<Vec<_>>().into_pyarray(py).into_any()
}

/// One value a row. Texts and integer lists make arrays of objects.
pub fn column<'py>(py: Python<'py>, array: &ArrayRef) -> Bound<'py, PyAny> {
    let objects = |objects: Vec<Py<PyAny>>| objects.into_pyarray(py).into_any();
    if let Some(values) = array.as_primitive_opt::<Int64Type>() {
        PyArray1::from_slice(py, values.values()).into_any()
    } else if let Some(values) = array.as_primitive_opt::<Float64Type>() {
        PyArray1::from_iter(py, values.iter().map(|value| value.unwrap_or(f64::NAN))).into_any()
    } else if let Some(values) = array.as_boolean_opt() {
        PyArray1::from_iter(py, values.values()).into_any()
    } else if let Some(lists) = array.as_list_opt::<i64>() {
        objects((0..lists.len()).map(|row| column(py, &lists.value(row)).unbind()).collect())
    } else {
        let string =
            |text: Option<&str>| PyString::new(py, text.unwrap_or_default()).into_any().unbind();
        objects(array.as_string::<i64>().iter().map(string).collect())
    }
}
