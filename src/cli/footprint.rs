//! Keeping a long-lived process small.

use std::time::Duration;

const START_UP: Duration = Duration::from_secs(2);

/// Unmaps the binary's code once start-up is over; what is still in use faults back in.
///
/// The kernel maps the pages around each one that runs, so start-up leaves most of the binary
/// resident, with every backend that this process will never use.
pub async fn shed_start_up_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    tokio::time::sleep(START_UP).await;
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker's two symbols bound read-only pages of the file, which cannot be dirty.
    // The last of them is left alone, since a writable segment may share it.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let length = (end.addr() - start.addr()) / page * page;
        libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED);
    }
}
