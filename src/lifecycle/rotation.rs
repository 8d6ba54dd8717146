//! One pass over a collection: everything that the plan asks for, short of retiring.

use std::collections::{BTreeMap, BTreeSet};

use super::design::{DesignSet, Note};
use super::observe::read_box;
use super::owned::OwnedBox;
use super::provision::{Inheritance, claim, provision};
use super::{Error, EventKind, Events, Observer, Server, grace};
use crate::clock::Clock;
use crate::couch::{Couch, CreateOptions, DatabaseInfo};
use crate::marker::Marker;
use crate::plan::{
    Action, BoxState, Circumstances, DesignSource, Policy, Provision, Standing, Step, Want, plan,
    standing, timestamp,
};

pub struct Rotation<'a> {
    pub couch: &'a Couch,
    pub server: &'a Server,
    pub policy: &'a Policy,
    /// What every collection on the server wants, this one included.
    pub wants: &'a [Want],
    /// The keys of the policy's ConfigMap, if it names one, or why they cannot be had.
    pub design_files: Option<Result<BTreeMap<String, String>, String>>,
    pub clock: &'a Clock,
    pub events: &'a Events,
}

/// What went wrong, and what is worth knowing, by box.
#[derive(Debug, Default)]
pub struct Findings {
    pub errors: BTreeMap<String, Error>,
    pub notes: BTreeSet<(Note, String)>,
}

impl Rotation<'_> {
    /// Creates, adopts and provisions the boxes that `observer` has just read.
    pub async fn provide(
        &self,
        observer: &mut Observer,
        circumstances: &Circumstances,
        findings: &mut Findings,
    ) {
        let mut is_stuck = false;
        for action in plan(self.policy, &observer.boxes, circumstances).actions {
            let outcome = match &action.step {
                // A box that cannot be made says the same of all that come after it.
                Step::Create { like } if !is_stuck => {
                    let outcome = self
                        .create(observer, &action, like.as_deref(), circumstances)
                        .await;
                    is_stuck = outcome.is_err();
                    outcome
                }
                Step::Adopt { established } => {
                    self.adopt(observer, &action, *established, circumstances)
                        .await
                }
                _ => continue,
            };
            findings
                .errors
                .extend(outcome.err().map(|error| (action.name, error)));
        }

        let mut sources = Sources {
            declared: self.declared().await,
            inherited: BTreeMap::new(),
        };
        for action in plan(self.policy, &observer.boxes, circumstances).actions {
            let Step::Provision(step) = &action.step else {
                continue;
            };
            match self.provision(observer, &action, step, &mut sources).await {
                Ok(notes) => findings
                    .notes
                    .extend(notes.into_iter().map(|note| (note, action.name.clone()))),
                Err(error) => drop(findings.errors.insert(action.name, error)),
            }
        }
    }

    /// Starts and ends grace periods, and removes the pins that have lapsed.
    pub async fn tend(
        &self,
        observer: &mut Observer,
        circumstances: &Circumstances,
        findings: &mut Findings,
    ) {
        for action in plan(self.policy, &observer.boxes, circumstances).actions {
            if let Err(error) = self.tend_box(observer, &action).await {
                observer.forget(&action.name);
                findings.errors.insert(action.name, error);
            }
        }
    }

    async fn create(
        &self,
        observer: &mut Observer,
        action: &Action,
        like: Option<&str>,
        circumstances: &Circumstances,
    ) -> Result<(), Error> {
        let db = self.couch.database(&action.name);
        let model = match like {
            Some(name) => Some(self.info(observer, name).await?),
            None => None,
        };
        let shards = self
            .couch
            .shards_like(model.as_ref().and_then(|model| model.shards));
        let options = CreateOptions {
            partitioned: self
                .policy
                .partitioned
                .or(model.map(|model| model.partitioned))
                .unwrap_or_default(),
            shards: self.policy.shards.or(shards),
        };
        if self.server.create(&db, options, self.wants).await? {
            let starts = timestamp(self.policy.calendar.start(action.slot));
            self.events.emit(
                EventKind::Created,
                &action.name,
                format_args!("was created for the period from {starts}"),
            );
        }
        self.claim(observer, action, false, circumstances)
            .await
            .map(drop)
    }

    async fn adopt(
        &self,
        observer: &mut Observer,
        action: &Action,
        established: bool,
        circumstances: &Circumstances,
    ) -> Result<(), Error> {
        if self
            .claim(observer, action, established, circumstances)
            .await?
        {
            self.events.emit(
                EventKind::Adopted,
                &action.name,
                "is now managed by this collection",
            );
        }
        Ok(())
    }

    /// Marks the box if a fresh look says that it may be adopted, and says whether it did.
    async fn claim(
        &self,
        observer: &mut Observer,
        action: &Action,
        established: bool,
        circumstances: &Circumstances,
    ) -> Result<bool, Error> {
        let Some(_lock) = self.server.try_lock_box(&action.name) else {
            return Ok(false);
        };
        let db = self.couch.database(&action.name);
        let found = read_box(&db, action.slot, None, Some(false)).await?;
        let (mut state, info) = found.ok_or_else(|| Error::changed(&db, "it is gone"))?;
        let may_claim = standing(self.policy, &state, circumstances) == Standing::Adoptable;
        if may_claim {
            let establish = |marker: &mut Marker| marker.provisioning.complete |= established;
            state.marker = Some(claim(&db, &state, self.policy, establish).await?);
        }
        observer.update(state, Some(info));
        Ok(may_claim)
    }

    async fn provision(
        &self,
        observer: &mut Observer,
        action: &Action,
        step: &Provision,
        sources: &mut Sources,
    ) -> Result<Vec<Note>, Error> {
        let Some(_lock) = self.server.try_lock_box(&action.name) else {
            return Ok(Vec::new());
        };
        let Some((state, mut owned)) = self.owned(observer, action) else {
            return Ok(Vec::new());
        };
        if let Some(name) = step
            .source
            .as_ref()
            .filter(|name| !sources.inherited.contains_key(*name))
        {
            let source = observer
                .boxes
                .iter()
                .find(|state| state.name == *name)
                .and_then(|state| state.marker.as_ref());
            if source.is_some_and(|marker| {
                marker.owner == owned.marker.owner && !marker.provisioning.complete
            }) {
                return Err(Error::NoDesignSource(format!(
                    "it waits for {name}, which it copies from"
                )));
            }
            let partitioned = self.info(observer, name).await?.partitioned;
            sources.inherited.insert(
                name.clone(),
                Inheritance::read(&self.couch.database(name), partitioned).await?,
            );
        }
        let inherited = step
            .source
            .as_ref()
            .and_then(|name| sources.inherited.get(name));
        let declared = sources.declared.as_ref().filter(|_| step.declared);
        let info = self.info(observer, &action.name).await?;
        let outcome = provision(&mut owned, &info, self.policy, step, declared, inherited).await;
        observer.update(
            BoxState {
                marker: Some(owned.marker),
                ..state
            },
            None,
        );
        outcome
    }

    async fn tend_box(&self, observer: &mut Observer, action: &Action) -> Result<(), Error> {
        if !matches!(
            action.step,
            Step::Release | Step::Reprieve | Step::StartGrace { .. } | Step::NoteCount
        ) {
            return Ok(());
        }
        // A retirement that holds the lock is cancelled after this pass, and its end starts another.
        let Some(_lock) = self.server.try_lock_box(&action.name) else {
            return Ok(());
        };
        let Some((mut state, mut owned)) = self.owned(observer, action) else {
            return Ok(());
        };
        match action.step {
            Step::Release => {
                owned.update(|marker| marker.pin = None).await?;
                self.events.emit(
                    EventKind::Released,
                    &action.name,
                    "is no longer pinned, and retires as usual",
                );
            }
            Step::Reprieve => {
                grace::reprieve(&mut owned, self.events).await?;
                state.has_seal_key = false;
            }
            Step::StartGrace { early } => {
                let is_first = !owned.marker.retirement.has_begun();
                grace::start(&mut owned, self.clock, early, self.events).await?;
                (state.has_seal_key, state.written) = (false, false);
                if is_first {
                    let why = if early {
                        " early, to free a slot in the budget"
                    } else {
                        ""
                    };
                    self.events.emit(
                        EventKind::Expired,
                        &action.name,
                        format_args!("expired{why}; its grace period has begun"),
                    );
                }
            }
            _ => {
                let seen = grace::count(&self.info(observer, &action.name).await?);
                owned.note_count(seen).await?;
            }
        }
        observer.update(
            BoxState {
                marker: Some(owned.marker),
                ..state
            },
            None,
        );
        Ok(())
    }

    async fn declared(&self) -> Option<Result<DesignSet, String>> {
        let DesignSource::Template(name) = &self.policy.design_source else {
            let files = self.design_files.as_ref()?;
            return Some(
                files
                    .as_ref()
                    .map(DesignSet::from_files)
                    .map_err(Clone::clone),
            );
        };
        let db = self.couch.database(name);
        let read = async {
            let Some(info) = db.info().await? else {
                return Ok(None);
            };
            DesignSet::from_database(&db, info.partitioned)
                .await
                .map(Some)
        };
        Some(match read.await {
            Ok(Some(set)) => Ok(set),
            Ok(None) => Err(format!(
                "the template database {name} does not exist; create it"
            )),
            Err(error) => Err(format!(
                "the template database {name} cannot be read: {error}"
            )),
        })
    }

    fn owned(&self, observer: &Observer, action: &Action) -> Option<(BoxState, OwnedBox)> {
        let state = observer.state(action.slot)?.clone();
        let owned = OwnedBox {
            db: self.couch.database(&action.name),
            marker: state.marker.clone()?,
        };
        Some((state, owned))
    }

    async fn info(&self, observer: &Observer, name: &str) -> Result<DatabaseInfo, Error> {
        let db = self.couch.database(name);
        match observer.info(name) {
            Some(info) => Ok(info.clone()),
            None => db
                .info()
                .await?
                .ok_or_else(|| Error::changed(&db, "it is gone")),
        }
    }
}

/// Read once a pass, however many boxes follow them.
struct Sources {
    declared: Option<Result<DesignSet, String>>,
    inherited: BTreeMap<String, Inheritance>,
}
