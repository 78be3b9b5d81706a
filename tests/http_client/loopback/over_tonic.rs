use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::*;

async fn check(stack: Stack, address: SocketAddr, is_safe: bool) -> Result<(), BoxError> {
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect_lazy();
    let mut request = tonic::Request::new(HealthCheckRequest { service: payload() });
    request.metadata_mut().insert(safety_header(is_safe), "yes".parse()?);
    let reply = HealthClient::new(stack.over(channel)).check(request).await?;
    assert_eq!(reply.into_inner().status, 1);
    Ok(())
}

#[tokio::test]
async fn survives_each_fault_only_if_safe() {
    super::survives_each_fault_only_if_safe(check).await;
}

#[tokio::test]
async fn a_call_that_never_reached_the_server_is_retried_whatever_its_method() {
    assert_eq!(attempts_when_refused(check, false).await, ATTEMPTS);

    let (stack, server) = (Stack::default(), Server::start(&[Step::RefuseStream]).await);
    check(stack.clone(), server.address, false).await.unwrap();
    assert_eq!(stack.attempts(), 2);
}

#[tokio::test]
async fn after_a_goaway_only_a_call_that_the_server_did_not_take_is_retried() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    for last_stream_taken in [0, 1] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            let go_away = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream_taken, 0, 0, 0, 0];
            while let Ok((mut socket, _)) = listener.accept().await {
                socket.write_all(&SETTINGS).await?;
                socket.read_exact(&mut [0; 1000]).await?;
                socket.write_all(&go_away).await?;
                socket.shutdown().await?;
                tokio::spawn(async move { socket.read_to_end(&mut Vec::new()).await });
            }
            std::io::Result::Ok(())
        });
        let stack = Stack::default();
        let error = check(stack.clone(), address, false).await.unwrap_err();
        assert_eq!(stack.attempts() > 1, last_stream_taken == 0, "{error:?}");
    }
}
