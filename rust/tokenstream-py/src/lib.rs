//! `tokenstream._native`. Each method converts its arguments, releases the interpreter lock, calls
//! the engine and converts the result. Settings arrive as JSON, already checked by the Python side.

mod archive;
mod arrays;
mod dataset;
mod errors;
mod lease;
mod loader;
mod order;
mod tokenizer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::archive::Archive;
    #[pymodule_export]
    use crate::arrays::Texts;
    #[pymodule_export]
    use crate::dataset::{ArrowBatch, ArrowBatches, Dataset, is_data_file};
    #[pymodule_export]
    use crate::lease::Lease;
    #[pymodule_export]
    use crate::loader::{Batches, Loader};
    #[pymodule_export]
    use crate::order::Order;
    #[pymodule_export]
    use crate::tokenizer::Tokenizer;
}
