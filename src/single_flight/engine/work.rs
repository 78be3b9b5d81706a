use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::MaybeDone;
use pin_project_lite::pin_project;

/// One caller's work, in a form that any member of the flight can drive.
pub(crate) type BoxWork<T> = Pin<Box<dyn Work<T>>>;

/// Work that has ended, or its panic.
pub(super) type Finished<T> = std::thread::Result<BoxWork<T>>;

/// A future whose output stays inside it for its owner, and whose waiters get a `T`.
pub(crate) trait Work<T>: Send {
    fn poll_work(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()>;

    /// What the waiters get from the output. `None` makes one of them take over.
    fn share(self: Pin<&mut Self>) -> Option<T>;

    /// Moves the output into `slot`, an `Option` of its type. One HTTP layer serves routes with
    /// different bodies and errors, so the flight cannot name that type.
    fn take_output(self: Pin<&mut Self>, slot: &mut dyn Any);
}

pub(crate) fn work<F, T: 'static>(future: F, share: fn(&mut F::Output) -> Option<T>) -> BoxWork<T>
where
    F: Future<Output: Send> + Send + 'static,
{
    Box::pin(Job { future: MaybeDone::Future(future), share })
}

pin_project! {
    struct Job<F: Future, T> {
        // Dropped as soon as it ends, so a permit that it holds is free for the next owner.
        #[pin]
        future: MaybeDone<F>,
        share: fn(&mut F::Output) -> Option<T>,
    }
}

impl<F: Future<Output: Send> + Send + 'static, T> Work<T> for Job<F, T> {
    fn poll_work(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.project().future.poll(cx)
    }

    fn share(self: Pin<&mut Self>) -> Option<T> {
        let this = self.project();
        this.future.output_mut().and_then(*this.share)
    }

    fn take_output(self: Pin<&mut Self>, slot: &mut dyn Any) {
        if let Some(slot) = slot.downcast_mut() {
            *slot = self.project().future.take_output();
        }
    }
}
