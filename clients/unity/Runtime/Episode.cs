using System;

namespace Peerloom
{
    public enum Ending { Terminated = 0, Truncated = 1, Abandoned = 2 }

    /// <summary>One run of play, from Node.Begin. No call allocates, and none waits for the network.</summary>
    public unsafe struct Episode
    {
        enum Operation { Record, Batch, Outcome, End }

        [ThreadStatic] static Values scratch;

        readonly Node node;
        readonly ulong id;

        internal Episode(Node node, ulong id)
        {
            this.node = node;
            this.id = id;
        }

        /// <summary>Copies one sample. A field with a default may be left out.</summary>
        public Result Record(Values sample) => Send(Operation.Record, sample);

        public Result Record<T>(T sample) where T : IValues => Record(ValuesOf(sample));

        /// <summary>Copies consecutive samples, from one array for each field.</summary>
        public Result RecordBatch(Values columns, int samples)
        {
            if (samples < 0) throw new PeerloomException(Failure.BadUse, "the number of samples is negative");
            return samples == 0 ? Result.Ok : Send(Operation.Batch, columns, samples);
        }

        /// <summary>Sets some episode-level fields, which are stored when the episode ends.</summary>
        public Result Outcome(Values outcome) => Send(Operation.Outcome, outcome);

        public Result Outcome<T>(T outcome) where T : IValues => Outcome(ValuesOf(outcome));

        /// <summary>Ends the episode. `last` holds any fields that were seen after the last sample.</summary>
        public Result End(Ending ending = Ending.Terminated, Values last = null) =>
            Send(Operation.End, last, 1, ending);

        public Result End<T>(Ending ending, T last) where T : IValues => End(ending, ValuesOf(last));

        /// <summary>Marks the samples from here on as a bot's, or as a person's.</summary>
        public Result SetBot(bool bot)
        {
            using (var call = Enter())
                return call.IsOpen ? Native.Check(Native.peerloom_set_bot(call.Node, id, bot ? 1 : 0)) : Result.Dropped;
        }

        static Values Scratch() => (scratch ?? (scratch = new Values())).Clear();

        static Values ValuesOf<T>(T fields) where T : IValues
        {
            var values = Scratch();
            fields.AddTo(values);
            return values;
        }

        Node.Call Enter()
        {
            if (node == null) throw new PeerloomException(Failure.BadUse, "this episode did not come from Node.Begin");
            return node.Enter();
        }

        Result Send(Operation operation, Values values, int samples = 1, Ending ending = Ending.Terminated)
        {
            values = values ?? Scratch();
            var count = (IntPtr)values.Count;
            using (var call = Enter())
            fixed (byte* bytes = values.Bytes)
            fixed (Native.Value* bound = values.Bound)
            {
                if (!call.IsOpen) return Result.Dropped;
                values.Bind(bytes, samples);
                switch (operation)
                {
                    case Operation.Record:
                        return Native.Check(Native.peerloom_record(call.Node, id, bound, count));
                    case Operation.Batch:
                        return Native.Check(Native.peerloom_record_batch(call.Node, id, bound, count, (IntPtr)samples));
                    case Operation.Outcome:
                        return Native.Check(Native.peerloom_outcome(call.Node, id, bound, count));
                    default:
                        var last = values.Count == 0 ? null : bound;
                        return Native.Check(Native.peerloom_end(call.Node, id, (int)ending, last, count));
                }
            }
        }
    }
}
