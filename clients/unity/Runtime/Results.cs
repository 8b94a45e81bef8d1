using System;

namespace Peerloom
{
    /// <summary>How a call went that did not throw.</summary>
    public enum Result
    {
        Ok = 0,
        /// <summary>Samples were not stored, a flush is held back, or the node is closed.</summary>
        Dropped = 1,
        /// <summary>The timeout has passed. The request stands.</summary>
        Pending = 2,
        /// <summary>No player has that name.</summary>
        NotFound = 3,
    }

    public enum Failure
    {
        /// <summary>A value does not fit its field. Nothing of the call is stored.</summary>
        BadValue = -1,
        /// <summary>Another argument is wrong.</summary>
        BadUse = -2,
        /// <summary>Memory, the disk or the sidecar failed.</summary>
        SystemError = -3,
    }

    /// <summary>A call was refused. The node goes on working.</summary>
    public sealed class PeerloomException : Exception
    {
        internal PeerloomException(Failure failure, string message) : base(message) { Failure = failure; }

        public Failure Failure { get; }
    }

    public enum DropReason { NoConsent, SpoolFull, DiskFull, ReadOnly, HomeInUse, IdleRepeat }

    /// <summary>A node's counts and state at one moment. A closed node's are all zero.</summary>
    public unsafe struct Status
    {
        readonly Native.Status raw;

        internal Status(Native.Status raw) { this.raw = raw; }

        /// <summary>Samples stored in this run.</summary>
        public ulong Samples => raw.Samples;
        /// <summary>Values that were left out, since their stream declares no such field.</summary>
        public ulong Undeclared => raw.Undeclared;
        public ulong OpenEpisodes => raw.OpenEpisodes;
        /// <summary>0 while there is no sidecar.</summary>
        public ulong SidecarPid => raw.SidecarPid;
        public ulong SidecarRestarts => raw.SidecarRestarts;
        public bool Consent => raw.Consent != 0;
        /// <summary>A flush has not been answered yet.</summary>
        public bool Flushing => raw.Flushing != 0;
        /// <summary>The network has yet to accept an erasure, from this run or an earlier one.</summary>
        public bool Erasing => raw.Erasing != 0;

        /// <summary>What last kept the sidecar from its work, or empty.</summary>
        public string Problem
        {
            get
            {
                var copy = raw;
                return Native.Decode(copy.Problem);
            }
        }

        public ulong Dropped(DropReason reason)
        {
            if ((uint)reason >= Native.Reasons) throw new ArgumentOutOfRangeException(nameof(reason));
            var copy = raw;
            return copy.Dropped[(int)reason];
        }
    }
}
