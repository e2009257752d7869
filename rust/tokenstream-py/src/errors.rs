//! The engine's errors as the exceptions of `tokenstream._errors`.

use pyo3::import_exception;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use tokenstream::Error;

import_exception!(tokenstream._errors, DamagedIndexError);
import_exception!(tokenstream._errors, DataChangedError);
import_exception!(tokenstream._errors, DataError);
import_exception!(tokenstream._errors, FileError);
import_exception!(tokenstream._errors, SettingsError);
import_exception!(tokenstream._errors, TokenizerError);
import_exception!(tokenstream._errors, WorkerError);

pub fn raise(error: Error) -> PyErr {
    let (message, option) = (error.to_string(), error.option());
    let raised = match error {
        Error::Settings(_) => SettingsError::new_err(message),
        Error::Data { .. } => DataError::new_err(message),
        Error::Changed { .. } => DataChangedError::new_err(message),
        Error::DamagedIndex { .. } => DamagedIndexError::new_err(message),
        Error::Io { .. } | Error::Cache { .. } => FileError::new_err(message),
        Error::Tokenizer(_) => TokenizerError::new_err(message),
        Error::Callback(cause) => {
            cause.downcast().map_or(WorkerError::new_err(message), |raised| *raised)
        }
        Error::Cancelled | Error::Worker(_) => WorkerError::new_err(message),
    };
    let name = |option| Python::attach(|py| raised.value(py).setattr("option", option));
    option.map_or(Ok(()), name).err().unwrap_or(raised)
}

/// Runs Python from an engine thread, carrying any exception through to [`raise`].
pub fn call_back<T>(call: impl FnOnce(Python) -> PyResult<T>) -> tokenstream::Result<T> {
    Python::attach(call).map_err(|raised| Error::Callback(Box::new(raised)))
}

pub fn settings<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| SettingsError::new_err(error.to_string()))
}
