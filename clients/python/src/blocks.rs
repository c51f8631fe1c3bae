//! The open `with` blocks of one lock object.
//!
//! A signal handler may raise between any two lines of Python. If `__enter__` and `__exit__` were
//! written in Python, such an exception could leave a lock held with no block to release it.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use crate::errors::Failure;

struct Block {
    /// The frame that runs the `with` statement. It identifies the block even if the block is in a
    /// generator, which may end on another thread.
    frame: Py<PyAny>,
    /// In a forked child this may come from another copy of the library, with a class of its own.
    claim: Py<PyAny>,
    guard: Py<PyAny>,
}

/// The base class of `dlock.Lock`, which supplies `_new_claim` and `_wait`.
#[pyclass(frozen, subclass, module = "dlock._native")]
pub struct Blocks(Mutex<Vec<Block>>);

#[pymethods]
impl Blocks {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: &Bound<'_, PyTuple>) -> Self {
        Self(Mutex::default())
    }

    fn __enter__(this: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let (py, frame) = (this.py(), calling_frame(this.py())?);
        let claim = this.call_method0("_new_claim")?;
        match this.call_method1("_wait", (&claim,)) {
            Ok(guard) => {
                this.get()._open(frame, claim.unbind(), guard.clone().unbind());
                Ok(guard.unbind())
            }
            Err(error) => claim.call_method1("release", (py.None(), false)).and(Err(error)),
        }
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: Py<PyAny>,
        error: Py<PyAny>,
        _traceback: Py<PyAny>,
    ) -> PyResult<()> {
        let block = self.take(&calling_frame(py)?)?;
        block.claim.call_method1(py, "release", (py.None(), true))?;
        block.guard.call_method1(py, "_end_block", (error,)).map(drop)
    }

    fn _open(&self, frame: Py<PyAny>, claim: Py<PyAny>, guard: Py<PyAny>) {
        self.0.lock().push(Block { frame, claim, guard });
    }

    /// Forgets the block that ends in `frame`, and returns its guard.
    fn _close(&self, frame: Py<PyAny>) -> PyResult<Py<PyAny>> {
        Ok(self.take(&frame)?.guard)
    }

    /// Lets the garbage collector close a coroutine or generator that was abandoned in a block.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Some(blocks) = self.0.try_lock() else { return Ok(()) };
        blocks.iter().try_for_each(|block| visit.call(&block.frame).and(visit.call(&block.guard)))
    }
}

impl Blocks {
    fn take(&self, frame: &Py<PyAny>) -> Result<Block, Failure> {
        let mut blocks = self.0.lock();
        // `ExitStack` ends a block in another frame than began it. Among several blocks, a guess
        // could release a lock under which work still goes on.
        let only = (blocks.len() == 1).then_some(0);
        match blocks.iter().rposition(|block| block.frame.is(frame)).or(only) {
            Some(index) => Ok(blocks.remove(index)),
            None => Err(Failure::invalid(format!(
                "cannot tell which of this lock's {} open blocks is ending: use a with statement, \
                 or call client.lock() for each block",
                blocks.len()
            ))),
        }
    }
}

fn calling_frame(py: Python<'_>) -> PyResult<Py<PyAny>> {
    static GET_FRAME: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(GET_FRAME.import(py, "sys", "_getframe")?.call0()?.unbind())
}
