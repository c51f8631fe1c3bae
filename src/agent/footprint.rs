//! Keeping a long-lived process small.

use std::time::Duration;

/// By now a command has usually connected, and only renews or waits.
pub const START_UP: Duration = Duration::from_millis(250);
const STRIPE_BYTES: usize = 16 << 10;

/// Unmaps the binary's code; what is still in use faults back in.
///
/// The kernel maps the pages around each one that runs, up to megabytes of them, so start-up
/// leaves most of the binary resident. It never does so across the end of a mapping, and stripes
/// with different advice are separate mappings.
pub fn shed_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker's two symbols bound read-only pages of the file, which cannot be dirty.
    // The last of them is left alone, since a writable segment may share it.
    unsafe {
        let stripe = STRIPE_BYTES.max(libc::sysconf(libc::_SC_PAGESIZE) as usize);
        let length = (end.addr() - start.addr()) / stripe * stripe;
        // A core dump leaves these pages out anyway, but for the first.
        for offset in (stripe..length).step_by(2 * stripe) {
            libc::madvise(
                start.wrapping_add(offset).cast_mut().cast(),
                stripe,
                libc::MADV_DONTDUMP,
            );
        }
        libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED);
    }
}

/// Sheds the code once start-up, which takes this long, is over.
pub async fn shed_code_after(start_up: Duration) {
    tokio::time::sleep(start_up).await;
    shed_code();
}
