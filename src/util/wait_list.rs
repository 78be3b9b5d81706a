use slab::Slab;

/// Waiters in arrival order, any of which can leave in constant time.
///
/// A waiter's entry outlives its place in the line: [`unlink_front`](Self::unlink_front) serves
/// it, and the entry stays readable until the holder of the [`Ticket`] removes it.
#[derive(Debug)]
pub(crate) struct WaitList<T> {
    nodes: Slab<Node<T>>,
    front: Option<usize>,
    back: Option<usize>,
    in_line: usize,
}

/// Names one entry. It is not `Clone`, so it cannot outlive the entry and name a later one.
#[derive(Debug)]
pub(crate) struct Ticket(usize);

#[derive(Debug)]
struct Node<T> {
    value: T,
    links: Option<Links>,
}

#[derive(Clone, Copy, Debug)]
struct Links {
    previous: Option<usize>,
    next: Option<usize>,
}

impl<T> Default for WaitList<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), front: None, back: None, in_line: 0 }
    }
}

impl<T> WaitList<T> {
    /// How many are still in line.
    pub(crate) fn len(&self) -> usize {
        self.in_line
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.in_line == 0
    }

    pub(crate) fn push_back(&mut self, value: T) -> Ticket {
        let links = Some(Links { previous: self.back, next: None });
        let index = self.nodes.insert(Node { value, links });
        match self.back.replace(index) {
            Some(previous) => self.links_mut(previous).next = Some(index),
            None => self.front = Some(index),
        }
        self.in_line += 1;
        Ticket(index)
    }

    pub(crate) fn get_mut(&mut self, ticket: &Ticket) -> &mut T {
        &mut self.nodes[ticket.0].value
    }

    pub(crate) fn is_in_line(&self, ticket: &Ticket) -> bool {
        self.nodes[ticket.0].links.is_some()
    }

    pub(crate) fn front_mut(&mut self) -> Option<&mut T> {
        Some(&mut self.nodes[self.front?].value)
    }

    /// Takes the first waiter out of the line and leaves its entry for the ticket's holder.
    pub(crate) fn unlink_front(&mut self) -> Option<&mut T> {
        let index = self.front?;
        self.unlink(index);
        Some(&mut self.nodes[index].value)
    }

    /// Removes an entry, in line or not.
    pub(crate) fn remove(&mut self, ticket: Ticket) -> T {
        self.unlink(ticket.0);
        let value = self.nodes.remove(ticket.0).value;
        if self.nodes.is_empty() && self.nodes.capacity() > 1024 {
            // A crowd that has left should not pin its memory.
            self.nodes = Slab::new();
        }
        value
    }

    fn unlink(&mut self, index: usize) {
        let Some(Links { previous, next }) = self.nodes[index].links.take() else { return };
        match previous {
            Some(previous) => self.links_mut(previous).next = next,
            None => self.front = next,
        }
        match next {
            Some(next) => self.links_mut(next).previous = previous,
            None => self.back = previous,
        }
        self.in_line -= 1;
    }

    fn links_mut(&mut self, index: usize) -> &mut Links {
        self.nodes[index].links.as_mut().expect("a neighbour in the line is linked")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaving_from_any_place_keeps_the_order_of_the_rest() {
        for leaver in 0..4 {
            let mut list = WaitList::default();
            let mut tickets: Vec<_> = (0..4).map(|n| list.push_back(n)).collect();
            assert_eq!(list.remove(tickets.remove(leaver)), leaver);
            tickets.push(list.push_back(4));
            assert_eq!(list.len(), 4);

            let served: Vec<_> = std::iter::from_fn(|| list.unlink_front().copied()).collect();
            assert_eq!(served, (0..5).filter(|&n| n != leaver).collect::<Vec<_>>());
            assert!(list.is_empty());
            let entries: Vec<_> = tickets.into_iter().map(|ticket| list.remove(ticket)).collect();
            assert_eq!(entries, served, "a served waiter's entry stays until it is removed");
        }
    }
}
