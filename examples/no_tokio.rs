//! The HTTP client stack on real sockets with no Tokio runtime: over hyper on smol, and over a
//! blocking transport under `block_on`.
//!
//! ```text
//! cargo run --example no_tokio
//! ```

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use smol::net::{TcpListener, TcpStream};
use smol_hyper::rt::FuturesIo;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::http::client::{Attempts, IdempotencyKeyLayer, RetryLayer};
use tower_steady::retry::RetryPolicy;
use tower_steady::testing::block_on;

fn main() -> Result<(), BoxError> {
    let listener = smol::block_on(TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    smol::spawn(serve(listener)).detach();

    let stack = ServiceBuilder::new()
        .layer(IdempotencyKeyLayer::new())
        .layer(RetryLayer::new(RetryPolicy::new()));
    let charge =
        || Request::post("/charges").header("host", "localhost").body("amount=5".to_owned());

    let on_smol = stack.service(service_fn(|request| send_with_hyper(address, request)));
    report("hyper on smol", &smol::block_on(on_smol.oneshot(charge()?))?);

    let blocking =
        stack.service(service_fn(|request| async move { send_blocking(address, &request) }));
    report("blocking", &block_on(blocking.oneshot(charge()?))?);
    Ok(())
}

fn report<B>(transport: &str, response: &Response<B>) {
    let attempts = response.extensions().get::<Attempts>().map_or(0, Attempts::count);
    println!("{transport}: {} after {attempts} attempts", response.status());
}

async fn send_with_hyper(
    address: SocketAddr,
    request: Request<String>,
) -> Result<Response<Incoming>, BoxError> {
    let socket = FuturesIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
    smol::spawn(connection).detach();
    Ok(sender.send_request(request).await?)
}

/// Stands in for a blocking HTTP library. It knows only enough HTTP/1.0 for the server below.
fn send_blocking(
    address: SocketAddr,
    request: &Request<String>,
) -> Result<Response<String>, BoxError> {
    let mut socket = std::net::TcpStream::connect(address)?;
    write!(socket, "{} {} HTTP/1.0\r\n", request.method(), request.uri())?;
    for (name, value) in request.headers() {
        write!(socket, "{name}: {}\r\n", value.to_str()?)?;
    }
    write!(socket, "content-length: {}\r\n\r\n{}", request.body().len(), request.body())?;

    let mut reply = String::new();
    socket.read_to_string(&mut reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").ok_or("the reply was cut off")?;
    let status =
        Response::builder().status(head.split(' ').nth(1).ok_or("the reply has no status")?);
    let fields = head.lines().skip(1).filter_map(|line| line.split_once(": "));
    Ok(fields
        .fold(status, |response, (name, value)| response.header(name, value))
        .body(body.to_owned())?)
}

/// Refuses every other request.
async fn serve(listener: TcpListener) {
    static BUSY: AtomicBool = AtomicBool::new(true);
    let handler = hyper::service::service_fn(async |request: Request<Incoming>| {
        request.into_body().collect().await?;
        let response = match BUSY.fetch_not(Ordering::Relaxed) {
            true => Response::builder().status(503).header("retry-after", "1"),
            false => Response::builder().status(201),
        };
        Ok::<_, BoxError>(response.body(String::new())?)
    });
    while let Ok((socket, _)) = listener.accept().await {
        let http = hyper::server::conn::http1::Builder::new();
        smol::spawn(http.serve_connection(FuturesIo::new(socket), handler)).detach();
    }
}
