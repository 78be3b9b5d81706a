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
