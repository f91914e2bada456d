//! Classifies a grey picture with the build of `demo`, through its C API.

use std::ffi::{CStr, CString};
use std::os::raw::{c_char, c_int, c_void};
use std::process::ExitCode;

/// `MODEL_IMAGE_COUNT` and `MODEL_OUTPUT_COUNT` in model.h.
const IMAGE_COUNT: usize = 3 * 32 * 32;
const OUTPUT_COUNT: usize = 10;
const MODEL_OK: c_int = 0;

#[link(name = "model", kind = "static")]
extern "C" {
    fn model_open(context: *mut *mut c_void, weights: *const c_char, threads: c_int) -> c_int;
    fn model_run(context: *mut c_void, image: *const f32, output: *mut f32) -> c_int;
    fn model_close(context: *mut c_void);
    fn model_status_text(status: c_int) -> *const c_char;
    fn model_last_error(context: *const c_void) -> *const c_char;
}

/// An open build. A context serves one thread at a time, which `&mut self` enforces.
struct Model {
    context: *mut c_void,
}

impl Model {
    fn open(weights: &str, threads: c_int) -> Result<Model, String> {
        let path = CString::new(weights).map_err(|error| error.to_string())?;
        let mut context = std::ptr::null_mut();
        match unsafe { model_open(&mut context, path.as_ptr(), threads) } {
            MODEL_OK => Ok(Model { context }),
            status => Err(unsafe { copy_text(model_status_text(status)) }),
        }
    }

    /// The C API cannot check a buffer's length, so the array types do.
    fn run(&mut self, image: &[f32; IMAGE_COUNT]) -> Result<[f32; OUTPUT_COUNT], String> {
        let mut output = [0.0; OUTPUT_COUNT];
        match unsafe { model_run(self.context, image.as_ptr(), output.as_mut_ptr()) } {
            MODEL_OK => Ok(output),
            _ => Err(unsafe { copy_text(model_last_error(self.context)) }),
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        unsafe { model_close(self.context) }
    }
}

/// Copies a C string that the library owns.
unsafe fn copy_text(text: *const c_char) -> String {
    CStr::from_ptr(text).to_string_lossy().into_owned()
}

fn classify() -> Result<(), String> {
    let weights = std::env::args().nth(1).ok_or("give the path of model.weights")?;
    let mut model = Model::open(&weights, 1)?;
    for score in model.run(&[0.5; IMAGE_COUNT])? {
        println!("{score}");
    }
    Ok(())
}

fn main() -> ExitCode {
    if let Err(message) = classify() {
        eprintln!("{message}");
        return ExitCode::from(2);
    }
    ExitCode::SUCCESS
}
