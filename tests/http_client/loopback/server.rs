//! A real HTTP/1 and HTTP/2 server that misbehaves to a script.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tower_steady::time::{Clock, TimeSource, Timer};

/// A gRPC health response that says `SERVING`. The HTTP clients take it as plain bytes.
pub(super) const REPLY: &[u8] = &[0, 0, 0, 0, 2, 8, 1];
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Answer,
    Hang,
    HangUpBeforeReading,
    HangUpAfterReading,
    HangUpMidBody,
    RefuseEarly,
    #[cfg(feature = "tonic-0_14")]
    RefuseStream,
    #[cfg(feature = "reqwest-0_13")]
    Redirect(SocketAddr),
}

#[derive(Clone)]
pub(super) struct Server {
    pub(super) address: SocketAddr,
    script: Arc<Mutex<VecDeque<Step>>>,
    /// The body of each request that was answered with success.
    pub(super) answered: Arc<Mutex<Vec<Bytes>>>,
    time: watch::Sender<Duration>,
}

impl Server {
    /// Once the script has run out, it answers.
    pub(super) async fn start(script: &[Step]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            script: Arc::new(Mutex::new(script.iter().copied().collect())),
            answered: Arc::default(),
            time: watch::Sender::default(),
        };
        let serving = server.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(socket));
            }
        });
        server
    }

    /// A clock that moves only when this server hangs, so a slow machine causes no timeout.
    pub(super) fn clock(&self) -> Clock {
        Clock::custom(self.clone())
    }

    async fn serve(self, socket: tokio::net::TcpStream) {
        let hang_up = Arc::new(Notify::new());
        let signal = hang_up.clone();
        let handler =
            hyper::service::service_fn(move |request| self.clone().act(request, signal.clone()));
        let builder = auto::Builder::new(TokioExecutor::new());
        tokio::select! {
            _ = builder.serve_connection(TokioIo::new(socket), handler) => {}
            () = hang_up.notified() => {}
        }
    }

    async fn act(
        self,
        request: Request<Incoming>,
        hang_up: Arc<Notify>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, tower::BoxError> {
        let step = self.script.lock().unwrap().pop_front().unwrap_or(Step::Answer);
        let response = Response::builder();
        let frames = |frames: Vec<Frame<Bytes>>| stream::iter(frames).map(Ok);
        let body = request.into_body();
        let response = match step {
            #[cfg(feature = "tonic-0_14")]
            Step::RefuseStream => return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into()),
            Step::RefuseEarly => response.status(503).body(UnsyncBoxBody::default()),
            #[cfg(feature = "reqwest-0_13")]
            Step::Redirect(to) => response
                .status(303)
                .header("location", format!("http://{to}/"))
                .body(UnsyncBoxBody::default()),
            Step::Answer => {
                let sent = body.collect().await.unwrap().to_bytes();
                self.answered.lock().unwrap().push(sent);
                let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                let reply = frames(vec![Frame::data(REPLY.into()), Frame::trailers(ok)]);
                response.body(StreamBody::new(reply).boxed_unsync())
            }
            Step::HangUpMidBody => {
                body.collect().await.unwrap();
                let end = stream::once(async move {
                    // Lets the first bytes be written.
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    hang_up.notify_one();
                    pending().await
                });
                let start = frames(vec![Frame::data(REPLY[..3].into())]);
                response.body(StreamBody::new(start.chain(end)).boxed_unsync())
            }
            Step::Hang => {
                self.time.send_modify(|time| *time += TIMEOUT);
                pending().await
            }
            Step::HangUpBeforeReading | Step::HangUpAfterReading => {
                if matches!(step, Step::HangUpAfterReading) {
                    body.collect().await.unwrap();
                }
                hang_up.notify_one();
                pending().await
            }
        };
        Ok(response.unwrap())
    }
}

impl TimeSource for Server {
    fn elapsed(&self) -> Duration {
        *self.time.borrow()
    }

    fn timer(&self, duration: Duration) -> Timer {
        let (mut time, end) = (self.time.subscribe(), self.elapsed() + duration);
        Timer::new(async move { drop(time.wait_for(|now| *now >= end).await) })
    }
}
