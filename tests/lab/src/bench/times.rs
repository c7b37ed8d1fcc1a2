//! One figure over the runs of a row.

use std::fmt;

/// Sorted and never empty, with a run that did not get there as infinity.
pub struct Times(Vec<f64>);

impl Times {
    pub fn of(runs: impl IntoIterator<Item = Option<f64>>) -> Option<Self> {
        let mut times: Vec<_> = runs.into_iter().map(|it| it.unwrap_or(f64::INFINITY)).collect();
        times.sort_by(f64::total_cmp);
        (!times.is_empty()).then_some(Self(times))
    }

    pub fn median(&self) -> f64 {
        (self.0[self.0.len() / 2] + self.0[(self.0.len() - 1) / 2]) / 2.0
    }
}

impl fmt::Display for Times {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let digits = out.precision().unwrap_or(1);
        let show = |time: f64| {
            if time.is_finite() { format!("{time:.digits$} s") } else { "stuck".into() }
        };
        match self.0[..] {
            [least, .., most] => {
                write!(out, "{} ({} to {})", show(self.median()), show(least), show(most))
            }
            _ => out.write_str(&show(self.median())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Times;

    #[test]
    fn a_stuck_run_counts_as_the_slowest() {
        let show = |runs: &[Option<f64>]| Times::of(runs.to_vec()).map(|it| it.to_string());
        assert_eq!(show(&[None, Some(3.0), Some(1.0)]).unwrap(), "3.0 s (1.0 s to stuck)");
        assert_eq!(show(&[Some(1.0), Some(2.0)]).unwrap(), "1.5 s (1.0 s to 2.0 s)");
        assert_eq!(show(&[None]).unwrap(), "stuck");
        assert_eq!(show(&[]), None);
    }
}
