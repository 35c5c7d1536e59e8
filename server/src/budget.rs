//! The memory that all requests share. Each pays for what it is about to allocate, and is refused if it cannot.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use axum::http::StatusCode;
use plateau_models::Bytes;

use super::error::ApiError;

/// A request that holds more than this is large.
const SMALL_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Budget {
    total: usize,
    held: AtomicUsize,
}

#[derive(Clone, Copy)]
enum RequestState {
    Arriving,
    Answering,
}

impl Budget {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, held: AtomicUsize::new(0) })
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn held(&self) -> usize {
        self.held.load(Ordering::Relaxed)
    }

    pub fn lease(self: &Arc<Self>) -> Arc<Lease> {
        Arc::new(Lease { budget: self.clone(), account: Mutex::default(), revocation: OnceLock::new() })
    }

    /// How full a request of this size may make the budget. So large ones cannot lock small ones out, and new
    /// ones cannot make an answer fail halfway.
    fn ceiling(&self, size: usize, stage: RequestState) -> usize {
        let sixteenths = match (size > SMALL_BYTES, stage) {
            (true, RequestState::Arriving) => 10,
            (true, RequestState::Answering) => 13,
            (false, RequestState::Arriving) => 15,
            (false, RequestState::Answering) => 16,
        };
        self.total / 16 * sixteenths
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Account {
    used: usize,
    /// What is kept for it, used or not.
    promised: usize,
    /// The length of a body that is on its way. It costs nothing, but says whether the request is a large one.
    declared: usize,
}

impl Account {
    fn held(self) -> usize {
        self.used.max(self.promised)
    }

    fn using(self, more: usize) -> Self {
        Self { used: self.used.saturating_add(more), ..self }
    }
}

/// What one request or connection holds of the budget, until this is dropped.
#[derive(Debug)]
pub struct Lease {
    budget: Arc<Budget>,
    account: Mutex<Account>,
    revocation: OnceLock<ApiError>,
}

impl Lease {
    /// Makes a large body count as one from its first bytes, so that many of them cannot lock small ones out.
    pub fn declare(&self, body_bytes: usize) {
        self.account().declared = body_bytes;
    }

    /// Pays for reading a request.
    pub fn take(&self, bytes: usize) -> Result<(), ApiError> {
        self.change(RequestState::Arriving, |account| account.using(bytes))
    }

    /// Sets aside what the answer is known to need, so that it is refused before any work is done.
    pub fn promise(&self, bytes: usize) -> Result<(), ApiError> {
        self.change(RequestState::Arriving, |account| Account {
            promised: account.using(bytes).used,
            ..account
        })
    }

    /// Pays for a part of the answer.
    pub fn spend(&self, bytes: usize) -> Result<(), ApiError> {
        self.change(RequestState::Answering, |account| account.using(bytes))
    }

    pub fn give_back(&self, bytes: usize) {
        let _cannot_fail =
            self.change(RequestState::Answering, |account| Account { used: account.used - bytes, ..account });
    }

    /// Gives back everything but `bytes`.
    pub fn keep(&self, bytes: usize) -> Result<(), ApiError> {
        self.change(RequestState::Arriving, |account| Account { used: bytes, declared: 0, ..account })
    }

    /// Ends the request: whatever still works for it fails with the first such cause at its next payment.
    pub fn revoke(&self, cause: impl FnOnce() -> ApiError) {
        self.revocation.get_or_init(cause);
    }

    pub fn check(&self) -> Result<(), ApiError> {
        self.revocation.get().cloned().map_or(Ok(()), Err)
    }

    pub fn is_large(&self) -> bool {
        self.account().held() > SMALL_BYTES
    }

    fn account(&self) -> std::sync::MutexGuard<'_, Account> {
        self.account.lock().expect("no holder panics")
    }

    fn change(&self, stage: RequestState, change: impl FnOnce(Account) -> Account) -> Result<(), ApiError> {
        let mut account = self.account();
        let changed = change(*account);
        let (before, after) = (account.held(), changed.held());
        if after <= before {
            self.budget.held.fetch_sub(before - after, Ordering::Relaxed);
        } else {
            self.check()?;
            let ceiling = self.budget.ceiling(after.max(changed.declared), stage);
            let grown = |held: usize| held.checked_add(after - before).filter(|held| *held <= ceiling);
            let outcome = self.budget.held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grown);
            outcome.map_err(|_| refusal(after, ceiling))?;
        }
        *account = changed;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.account().held(), Ordering::Relaxed);
    }
}

fn refusal(needed: usize, ceiling: usize) -> ApiError {
    // Its own connection is paid for too, so trying again could not help one that needs nearly all.
    if needed > ceiling.saturating_sub(SMALL_BYTES) {
        let [needed, ceiling] = [needed, ceiling].map(|bytes| Bytes(bytes as u64));
        let message = format!(
            "the request and its answer need {needed} of memory or more, and one request must stay below {ceiling}; \
             send or ask for less, or raise the server's --request-memory"
        );
        return ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message);
    }
    let message = "other requests hold the server's --request-memory; try again shortly";
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "memory_busy", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_requests_leave_room_for_answers_and_for_small_ones() {
        let budget = Budget::new(64 * MIB);
        let [first, second, small] = [(); 3].map(|()| budget.lease());
        let status =
            |outcome: Result<(), ApiError>| outcome.map_or_else(|error| error.status.as_u16(), |()| 200);
        assert_eq!(
            [first.take(41 * MIB), first.promise(38 * MIB), second.take(3 * MIB)].map(status),
            [413, 200, 429]
        );
        assert_eq!(
            [first.spend(50 * MIB), first.spend(3 * MIB), small.take(MIB)].map(status),
            [200, 413, 200]
        );
        first.give_back(50 * MIB);
        small.revoke(ApiError::client_gone);
        assert_eq!((budget.held(), status(small.take(1))), (39 * MIB, 499));
        drop((first, second, small));
        assert_eq!(budget.held(), 0);
    }
}
